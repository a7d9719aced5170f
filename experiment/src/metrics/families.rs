//! The metrics' names and values.

use std::collections::BTreeMap;

use evfab_event_builder::{Histogram, Losses, PeerStats, Stats};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

/// A name, a help text, and how to get the value.
type Definition<T> = (&'static str, &'static str, fn(&T) -> f64);

const COUNTERS: [Definition<Stats>; 5] = [
    ("events_built_total", "Whole events that the sink has finished with.", |n| {
        n.settled().built as f64
    }),
    ("events_incomplete_total", "The same for events that lack a source.", |n| {
        n.settled().incomplete as f64
    }),
    ("events_corrupt_total", "The same for events that lack a damaged fragment.", |n| {
        n.settled().corrupt as f64
    }),
    ("fragments_read_total", "Fragments that the source has supplied.", |n| {
        n.fragments_read as f64
    }),
    ("wire_bytes_total", "Fragment bytes sent through the network.", |n| n.wire_bytes as f64),
];

const GAUGES: [Definition<Stats>; 3] = [
    ("run_number", "The current or last run. Counters start anew in each.", |n| {
        n.run_number as f64
    }),
    (
        "free_room_messages",
        "Messages that the builder has room for, from the source with the least.",
        |n| n.free_room as f64,
    ),
    ("events_in_sink", "Events that the sink holds.", |n| {
        (n.in_sink.built + n.in_sink.incomplete + n.in_sink.corrupt) as f64
    }),
];

const PEER_COUNTERS: [Definition<PeerStats>; 5] = [
    ("peer_sent_bytes_total", "Fragment bytes sent to the peer.", |p| p.bytes_sent as f64),
    ("peer_received_bytes_total", "Fragment bytes received from the peer.", |p| {
        p.bytes_received as f64
    }),
    ("peer_stalls_total", "Messages that had to wait for the peer's credit.", |p| p.stalls as f64),
    ("peer_stalled_seconds_total", "How long they waited.", |p| p.stalled_for.as_secs_f64()),
    ("peer_link_failures_total", "Links to the peer that failed.", |p| p.failures as f64),
];

fn fragments_lost(losses: &Losses) -> [(&'static str, u64); 7] {
    [
        ("in_flight", losses.in_flight),
        ("unsent", losses.unsent),
        ("late", losses.late),
        ("no_majority", losses.no_majority),
        ("not_taken", losses.not_taken),
        ("damaged", losses.damaged),
        ("abandoned", losses.abandoned),
    ]
}

/// The rank, and perhaps a second label.
type Labels = (usize, Option<(&'static str, String)>);

fn metric((rank, other): Labels) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    Metric::from_label([("rank", rank.to_string())].into_iter().chain(other).map(pair).collect())
}

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    fn push(&mut self, kind: MetricType, name: &str, help: &str, metrics: Vec<Metric>) {
        let (mut family, is_empty) = (MetricFamily::default(), metrics.is_empty());
        family.set_name(format!("evfab_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.0.extend((!is_empty).then_some(family));
    }

    /// The values of one rank's lives add up.
    fn counter(&mut self, name: &str, help: &str, values: impl Iterator<Item = (Labels, f64)>) {
        let mut sums = BTreeMap::<_, f64>::new();
        values.for_each(|(labels, value)| *sums.entry(labels).or_default() += value);
        let counter = |(labels, value)| {
            let (mut metric, mut counter) = (metric(labels), proto::Counter::default());
            counter.set_value(value);
            metric.set_counter(counter);
            metric
        };
        self.push(MetricType::COUNTER, name, help, sums.into_iter().map(counter).collect());
    }

    /// The last life's value counts.
    fn gauge(&mut self, name: &str, help: &str, values: impl Iterator<Item = (Labels, f64)>) {
        let gauge = |(labels, value)| {
            let (mut metric, mut gauge) = (metric(labels), proto::Gauge::default());
            gauge.set_value(value);
            metric.set_gauge(gauge);
            metric
        };
        self.push(
            MetricType::GAUGE,
            name,
            help,
            values.collect::<BTreeMap<_, _>>().into_iter().map(gauge).collect(),
        );
    }
}

fn histogram((rank, times): (usize, Histogram)) -> Metric {
    let bucket = |(bound, count): (std::time::Duration, u64)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound.as_secs_f64());
        bucket.set_cumulative_count(count);
        bucket
    };
    let (mut metric, mut histogram) = (metric((rank, None)), proto::Histogram::default());
    histogram.set_sample_count(times.count());
    histogram.set_sample_sum(times.sum().as_secs_f64());
    histogram.set_bucket(times.cumulative_counts().map(bucket).collect());
    metric.set_histogram(histogram);
    metric
}

/// The counts of these nodes in Prometheus's text format, each with the label `rank`.
///
/// A restarted node may have an entry for each life, oldest first. Its counters are their sums.
pub fn text<'a>(nodes: impl IntoIterator<Item = &'a Stats>) -> String {
    let nodes: Vec<_> = nodes.into_iter().filter_map(|stats| Some((stats.rank?, stats))).collect();
    let each = |value: fn(&Stats) -> f64| {
        nodes.iter().map(move |(rank, stats)| ((*rank, None), value(stats)))
    };
    let each_peer = |value: fn(&PeerStats) -> f64| {
        nodes.iter().flat_map(move |(rank, stats)| {
            // Two sources have no link.
            let peers =
                stats.peers.iter().enumerate().filter(|(_, peer)| **peer != PeerStats::default());
            peers.map(move |(peer, counts)| {
                ((*rank, Some(("peer", peer.to_string()))), value(counts))
            })
        })
    };
    let each_cause = |causes: fn(&Stats) -> Vec<(&'static str, u64)>| {
        nodes.iter().flat_map(move |(rank, stats)| {
            causes(stats)
                .into_iter()
                .map(move |(cause, count)| ((*rank, Some(("cause", cause.into()))), count as f64))
        })
    };
    let mut families = Families::default();
    COUNTERS.into_iter().for_each(|(name, help, value)| families.counter(name, help, each(value)));
    let events =
        each_cause(|n| vec![("not_taken", n.events_not_taken), ("abandoned", n.events_abandoned)]);
    families.counter("events_lost_total", "Events that were built here and then lost.", events);
    let fragments = each_cause(|n| fragments_lost(&n.losses).into());
    families.counter("fragments_lost_total", "Fragments that this node saw lost.", fragments);
    GAUGES.into_iter().for_each(|(name, help, value)| families.gauge(name, help, each(value)));
    PEER_COUNTERS
        .into_iter()
        .for_each(|(name, help, value)| families.counter(name, help, each_peer(value)));
    families.gauge(
        "peer_up",
        "1 while messages can go to the peer.",
        each_peer(|peer| f64::from(peer.is_up)),
    );

    let mut times = BTreeMap::<_, Histogram>::new();
    nodes.iter().for_each(|(rank, stats)| *times.entry(*rank).or_default() += &stats.time_to_sink);
    let help = "For each event, from the arrival of its block's first message to the sink.";
    families.push(
        MetricType::HISTOGRAM,
        "time_to_sink_seconds",
        help,
        times.into_iter().map(histogram).collect(),
    );
    TextEncoder::new().encode_to_string(&families.0).expect("each family has a name and a metric")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cause_of_loss_has_its_label() {
        let json = serde_json::to_value(Losses::default()).unwrap();
        let mut labels = fragments_lost(&Losses::default()).map(|(cause, _)| cause);
        labels.sort_unstable();
        let mut keys: Vec<_> = json.as_object().unwrap().keys().collect();
        keys.sort_unstable();
        assert_eq!(keys, labels);
    }
}
