//! What follows from a description, with the defaults filled in.

use std::path::Path;

use evfab_api::Address;
use evfab_event_builder::{Assignment, Config, FragmentHeader, Generator, Role};

use super::{Description, NodeDescription};
use crate::placement::Placement;

const USUAL_SIZE: usize = 200;
/// The length that the messages of a run with roles stay within, unless `block_events` is given.
const USUAL_MESSAGE: usize = 1 << 20;
/// The same for a source with a size of its own, which should not shorten the others' for little.
const LARGE_MESSAGE: usize = 64 << 20;

fn longest((size, std_dev): (usize, usize)) -> usize {
    size.saturating_add(std_dev.saturating_mul(3)).saturating_add(FragmentHeader::SIZE)
}

impl Description {
    fn of_node<'a, T>(
        &'a self,
        rank: usize,
        value: impl FnOnce(&'a NodeDescription) -> Option<T>,
    ) -> Option<T> {
        self.node.get(rank).and_then(value)
    }

    /// How many nodes it has, if it says.
    pub fn node_count(&self) -> Option<usize> {
        let with_roles =
            self.sources.zip(self.builders).map(|(sources, builders)| sources + builders);
        self.nodes.or(with_roles).or(Some(self.node.len()).filter(|count| *count > 0))
    }

    /// The address of each rank, or none if the nodes have none.
    pub fn addresses(&self) -> Vec<Address> {
        let addresses = self.node.iter().map(|node| node.address.as_ref()?.parse().ok());
        addresses.collect::<Option<_>>().unwrap_or_default()
    }

    /// The rank of the node with this name.
    pub fn rank_named(&self, name: &str) -> Option<usize> {
        self.node.iter().position(|node| node.name.as_deref() == Some(name))
    }

    /// Whether any node only reads out or only builds.
    pub fn has_roles(&self) -> bool {
        self.sources.is_some()
            || self.node.iter().any(|node| node.role.is_some_and(|role| role != Role::Both))
    }

    /// What `rank` does.
    pub fn role(&self, rank: usize) -> Role {
        let by_count =
            self.sources.map(|sources| if rank < sources { Role::Source } else { Role::Builder });
        self.of_node(rank, |node| node.role).or(by_count).unwrap_or_default()
    }

    /// The mean of the payloads of `rank`, and their standard deviation. `None` gives those of a
    /// source with no size of its own.
    pub fn payloads(&self, rank: Option<usize>) -> (usize, usize) {
        let own = rank.and_then(|rank| self.of_node(rank, |node| node.size));
        let size = own.or(self.size).unwrap_or(USUAL_SIZE);
        let usual = if self.in_place == Some(true) { 0 } else { size / 10 };
        (size, self.std_dev.filter(|_| own.is_none()).unwrap_or(usual))
    }

    /// The made-up fragments of `rank`.
    pub fn generator(&self, rank: usize) -> Generator {
        let (size, std_dev) = self.payloads(Some(rank));
        let generator = Generator::new(size, std_dev, self.seed.unwrap_or(0) ^ (rank as u64) << 32);
        let generator = self
            .rate
            .into_iter()
            .filter(|rate| *rate > 0)
            .fold(generator, Generator::events_per_second);
        if self.writes_files() { generator.writing_payloads() } else { generator }
    }

    /// Whether any builder writes run files.
    pub fn writes_files(&self) -> bool {
        self.output.is_some() || self.node.iter().any(|node| node.output.is_some())
    }

    /// The folder for the files of `rank`, if it writes any.
    pub fn output(&self, rank: usize) -> Option<&Path> {
        let folder = self.of_node(rank, |node| node.output.as_deref()).or(self.output.as_deref());
        folder.filter(|_| self.role(rank).is_builder())
    }

    /// The device of `rank`.
    pub fn device(&self, rank: usize) -> Option<&str> {
        self.of_node(rank, |node| node.device.as_deref()).or(self.device.as_deref())
    }

    /// The cores and the memory of `rank`.
    pub fn placement(&self, rank: usize) -> Placement {
        let cores = self.of_node(rank, |node| node.cores.clone()).or_else(|| self.cores.clone());
        Placement::new(cores, self.of_node(rank, |node| node.numa_node).or(self.numa_node))
    }

    /// The settings for nodes at these addresses: as a rule, its own [`addresses`](Self::addresses).
    /// They are those of `evfab events`, so your own program can be one node of the command's run.
    pub fn config(&self, addresses: Vec<Address>) -> Config {
        let mut config = Config::new(addresses);
        config.roles = (0..config.addresses.len()).map(|rank| self.role(rank)).collect();
        let has_sinks = !self.sink_rate.is_empty() || self.writes_files() || self.publish.is_some();
        let assignment =
            if self.has_roles() || has_sinks { Assignment::ByLoad } else { Assignment::Fixed };
        config.assignment = Some(self.assign.unwrap_or(assignment));
        self.set_sizes(&mut config);
        config.run_id = self.run_id.unwrap_or(config.run_id);
        config.first_id = self.first_id.unwrap_or(config.first_id);
        config.events = self.events.map(|events| events.saturating_add(config.first_id));
        config.credits = self.credits.unwrap_or(config.credits);
        config.flush_after = self.flush_after.unwrap_or(config.flush_after);
        config.checksums = self.checksums.unwrap_or(config.checksums);
        config.local_shortcut = self.local_shortcut.unwrap_or(config.local_shortcut);
        config.fail_on_loss = self.fail_on_loss.unwrap_or(config.fail_on_loss);
        config.liveness = self.peer_timeout.unwrap_or(config.liveness);
        config.deadline = self.source_timeout.unwrap_or(config.deadline);
        config.quorum_timeout = self.quorum_timeout.unwrap_or(config.quorum_timeout);
        (config.sink_timeout, config.quorum, config.block_span) =
            (self.sink_timeout, self.quorum, self.block_span);
        config
    }

    fn set_sizes(&self, config: &mut Config) {
        let fitted = self.size.map(|_| longest(self.payloads(None)));
        config.max_fragment_size = self.max_fragment.or(fitted).unwrap_or(config.max_fragment_size);
        for (rank, node) in self.node.iter().enumerate() {
            let fitted = node.size.map(|_| longest(self.payloads(Some(rank))));
            config.fragment_sizes.extend(node.max_fragment.or(fitted).map(|size| (rank, size)));
            config.sparse.extend((node.sparse == Some(true)).then_some(rank));
        }
        let usual = self.has_roles().then(|| USUAL_MESSAGE / config.max_fragment_size.max(1));
        let large = config.fragment_sizes.values().map(|size| LARGE_MESSAGE / size.max(&1));
        let in_place = (self.in_place == Some(true)).then_some(1);
        let most = large.chain(usual).chain(in_place).fold(config.block_events, usize::min);
        config.block_events = self.block_events.unwrap_or(most.max(1));
    }
}
