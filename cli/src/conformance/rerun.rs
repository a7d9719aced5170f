//! The command that runs one failed case or link again.

use std::net::SocketAddr;

use evfab_conformance::Case;

use super::Plan;
use crate::backend::Backend;
use crate::cluster::pairing::Pair;
use crate::cluster::{Hub, Launcher, port_of};
use crate::values::shell_word;

/// With no case, only the link is checked.
fn command(plan: &Plan<'_>, backend: &str, case: Option<&Case>) -> String {
    let args = plan.args;
    let choice = plan.backend.child(backend);
    let choice = choice.get_args().map(|word| shell_word(&word.to_string_lossy()));
    let mut words: Vec<_> = ["evfab conformance".into()].into_iter().chain(choice).collect();
    words.extend((args.patience != 1).then(|| format!("--patience {}", args.patience)));
    if let Some(case) = case {
        words.extend(args.strict.then(|| "--strict".into()));
        words.push(format!("--filter {}", case.name()));
    } else {
        words.extend(args.links.max_latency.map(|most| format!("--max-latency {most}")));
        words.extend(args.links.min_bandwidth.map(|least| format!("--min-bandwidth {least}")));
        words.push("--links-only".into());
    }
    words.join(" ")
}

pub(super) fn here(plan: &Plan<'_>, backend: &Backend, case: &Case) -> String {
    let command = command(plan, &backend.to_string(), Some(case));
    match (backend, plan.args.seed) {
        (Backend::Sim(_), seed @ 1..) => format!("{command} --seed {seed}"),
        _ => command,
    }
}

pub(super) fn across(
    hub: &Hub,
    plan: &Plan<'_>,
    provider: &str,
    ranks: Pair,
    case: Option<&Case>,
) -> String {
    let command = command(plan, provider, case);
    let [first, second] = ranks.map(|rank| shell_word(&hub.host(rank).name.unwrap_or_default()));
    let port = port_of(&first);
    let rendezvous = hub
        .control_address(ranks[0])
        .map_or(format!("{first}:{port}"), |ip| shell_word(&SocketAddr::new(ip, port).to_string()));
    match hub.launcher {
        Some(Launcher::Slurm) if first == second => {
            format!("srun --nodes 1 --ntasks 2 --nodelist {first} {command}")
        }
        Some(Launcher::Slurm) => {
            format!("srun --nodes 2 --ntasks 2 --nodelist {first},{second} {command}")
        }
        Some(Launcher::Mpich) => format!("mpiexec -n 2 -hosts {first},{second} {command}"),
        Some(Launcher::OpenMpi) => {
            format!("mpiexec -n 2 --host {first},{second} {command} --rendezvous {rendezvous}")
        }
        Some(Launcher::Pals) if first == second => {
            format!("mpiexec -n 2 --ppn 2 --hosts {first} {command}")
        }
        Some(Launcher::Pals) => format!("mpiexec -n 2 --ppn 1 --hosts {first},{second} {command}"),
        Some(Launcher::Other) | None => format!(
            "{command} --listen {rendezvous} # on {first}; it prints the command for {second}"
        ),
    }
}
