//! Which node builds a block, and in what order a source sends.

/// Which node builds a block of events, and in which order a source serves the builders.
///
/// `builder` applies under [`Assignment::Fixed`](crate::Assignment::Fixed), and nodes whose
/// answers differ are refused. A schedule sees only the builders: `nodes` is their number, and they
/// are counted from 0 in the order of their ranks. A round is one block for each of them.
pub trait Schedule {
    /// The builder of `block`: one of `living`, which is sorted and never empty.
    ///
    /// Sources may briefly disagree on who lives. The fewer blocks change their builder when one
    /// node goes, the fewer events that costs.
    fn builder(&self, block: u64, nodes: usize, living: &[usize]) -> usize;

    /// When in each round `source` sends to `builder`: lower turns go first. A builder without
    /// credit is passed over and served later.
    fn turn(&self, source: usize, builder: usize, nodes: usize) -> usize;
}

/// Block k goes to node k mod N, and source r serves r + 1, r + 2 and so on, itself last. At any
/// moment each builder then receives from one source. A dead node's blocks go to the living in turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearShift;

impl Schedule for LinearShift {
    fn builder(&self, block: u64, nodes: usize, living: &[usize]) -> usize {
        let (round, home) = (block / nodes as u64, (block % nodes as u64) as usize);
        if living.binary_search(&home).is_ok() {
            return home;
        }
        living[((round + home as u64) % living.len() as u64) as usize]
    }

    fn turn(&self, source: usize, builder: usize, nodes: usize) -> usize {
        (builder + nodes - source - 1) % nodes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_sources_serve_a_builder_in_the_same_turn() {
        for builder in 0..7 {
            let mut turns: Vec<_> =
                (0..7).map(|source| LinearShift.turn(source, builder, 7)).collect();
            assert_eq!(turns[builder], 6);
            turns.sort_unstable();
            assert_eq!(turns, [0, 1, 2, 3, 4, 5, 6]);
        }
    }

    #[test]
    fn a_dead_share_is_spread_evenly_and_the_others_stay() {
        let mut blocks = [0; 4];
        for block in 0..120 {
            let builder = LinearShift.builder(block, 4, &[0, 1, 3]);
            assert!(block % 4 == 2 || builder as u64 == block % 4);
            blocks[builder] += 1;
        }
        assert_eq!(blocks, [40, 40, 0, 40]);
    }
}
