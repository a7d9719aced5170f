//! Compares every size, offset and constant of the bindings with the C headers.
//!
//! Two programs are generated from the text of the bindings, one in C and one in Rust, and must
//! print the same lines.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;
use std::process::Command;

const BINDINGS: &str = include_str!("../src/bindings.rs");
const HEADERS: [&str; 8] =
    ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_eq", "fi_errno", "fi_rma", "fi_tagged"];

/// A fact about the bindings, as an expression in C and in Rust.
struct Fact {
    c: String,
    rust: String,
}

fn facts() -> Vec<Fact> {
    let mut facts = Vec::new();
    let mut current: Option<(&str, Vec<&str>)> = None;
    for line in BINDINGS.lines() {
        if let Some((name, _)) =
            line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':'))
        {
            facts.push(Fact { c: name.into(), rust: name.into() });
        } else if let Some(name) =
            line.strip_prefix("pub struct ").and_then(|rest| rest.strip_suffix(" {"))
        {
            current = Some((name, Vec::new()));
        } else if let Some((field, _)) =
            line.strip_prefix("    pub ").and_then(|rest| rest.split_once(':'))
        {
            current.iter_mut().for_each(|(_, fields)| fields.push(field));
        } else if line == "}"
            // A struct with no public field is only declared in C.
            && let Some((name, fields)) = current.take().filter(|(_, fields)| !fields.is_empty())
            && fields != ["_address"]
            && !name.starts_with("fi_ops_atomic")
            && !name.starts_with("fi_ops_collective")
            && name != "fid_av_set"
        {
            facts.push(Fact {
                c: format!("sizeof(struct {name})"),
                rust: format!("size_of::<{name}>()"),
            });
            for field in fields.iter().filter(|field| !field.starts_with('_')) {
                facts.push(Fact {
                    c: format!("offsetof(struct {name}, {})", field.trim_end_matches('_')),
                    rust: format!("std::mem::offset_of!({name}, {field})"),
                });
            }
        }
    }
    facts
}

fn build_and_run(compiler: &mut Command, source: &Path, text: &str) -> String {
    std::fs::write(source, text).unwrap();
    let program = source.with_extension("exe");
    let built = compiler.arg(source).arg("-o").arg(&program).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap()
}

fn has_headers_1_17() -> bool {
    let header = std::fs::read_to_string("/usr/include/rdma/fabric.h").unwrap_or_default();
    header.contains("FI_MAJOR_VERSION 1\n") && header.contains("FI_MINOR_VERSION 17\n")
}

#[test]
fn bindings_match_the_c_headers() {
    if !has_headers_1_17() {
        let reason = "the headers of libfabric 1.17 are not installed";
        assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{reason}");
        return writeln!(std::io::stderr(), "SKIPPED bindings_match_the_c_headers: {reason}")
            .unwrap();
    }
    let facts = facts();
    assert!(facts.len() > 600, "only {} facts were found in the bindings", facts.len());

    let mut c: String = HEADERS.iter().map(|name| format!("#include <rdma/{name}.h>\n")).collect();
    c += "#include <stdio.h>\nint main(void) {\n";
    let mut rust = format!("#![allow(warnings)]\n{BINDINGS}\nfn main() {{\n");
    for Fact { c: in_c, rust: in_rust } in &facts {
        writeln!(c, "printf(\"{in_c} %llu\\n\", (unsigned long long) {in_c});").unwrap();
        writeln!(rust, "show(\"{in_c}\", {in_rust} as u64);").unwrap();
    }
    c += "}\n";
    rust += "}\nfn show(name: &str, value: u64) { println!(\"{name} {value}\") }\n";

    let folder = tempfile::tempdir().unwrap();
    let from_c = build_and_run(&mut Command::new("cc"), &folder.path().join("in_c.c"), &c);
    let mut rustc = Command::new("rustc");
    let from_rust =
        build_and_run(rustc.arg("--edition=2024"), &folder.path().join("in_rust.rs"), &rust);
    assert_eq!(from_c.lines().count(), facts.len());
    assert_eq!(from_rust.lines().count(), facts.len());
    for (in_c, in_rust) in from_c.lines().zip(from_rust.lines()) {
        assert_eq!(in_c, in_rust);
    }
}
