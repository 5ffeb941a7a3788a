//! Finds the regions that meet a given one, without looking at them all.
//!
//! Slices need not form a grid, so they go in bounding-box trees. A tree is built once; adding one
//! region at a time keeps trees of distinct sizes and merges equal ones, as a binary counter carries.

use super::Region;

const LEAF_SIZE: usize = 8;

/// Regions of one rank, numbered in the order given.
#[derive(Default)]
pub struct RegionSet {
    trees: Vec<Tree>,
    len: usize,
}

type Member = (usize, Region);

struct Tree {
    bounds: Region,
    len: usize,
    content: Content,
}

enum Content {
    Leaf(Vec<Member>),
    Split(Box<[Tree; 2]>),
}

impl RegionSet {
    pub fn new(regions: impl Iterator<Item = Region>) -> Self {
        let members: Vec<_> = regions.enumerate().collect();
        Self { len: members.len(), trees: vec![Tree::build(members)] }
    }

    pub fn push(&mut self, region: Region) {
        let mut members = vec![(self.len, region)];
        self.len += 1;
        while let Some(tree) = self.trees.pop_if(|tree| tree.len <= members.len()) {
            tree.dissolve(&mut members);
        }
        self.trees.push(Tree::build(members));
    }

    /// Visits the members that meet `region`, until `visit` gives something.
    pub fn find<'a, T>(
        &'a self,
        region: &Region,
        mut visit: impl FnMut(usize, &'a Region) -> Option<T>,
    ) -> Option<T> {
        self.trees.iter().find_map(|tree| tree.find(region, &mut visit))
    }
}

impl Tree {
    fn build(mut members: Vec<Member>) -> Self {
        let len = members.len();
        let mut bounds = members.first().map_or(Region::whole(&[0]), |(_, region)| region.clone());
        for (_, region) in &members {
            for (bound, range) in bounds.0.iter_mut().zip(&region.0) {
                *bound = bound.start.min(range.start)..bound.end.max(range.end);
            }
        }
        if len <= LEAF_SIZE {
            return Self { bounds, len, content: Content::Leaf(members) };
        }
        // The best axis is the one along which most members fit end to end: a cut there crosses fewest.
        let fit = |axis: usize, span: u64| {
            let total: u128 = members.iter().filter_map(|(_, at)| at.lens().nth(axis)).map(u128::from).sum();
            (u128::from(span) << 32) / total.max(1)
        };
        let axis =
            bounds.lens().enumerate().max_by_key(|&(axis, span)| fit(axis, span)).map_or(0, |(axis, _)| axis);
        // Ties are broken by the other axes, so that a row of a grid is not scattered over both halves.
        members.select_nth_unstable_by(len / 2, |(_, a), (_, b)| {
            let middle = |region: &Region| region.0.get(axis).map(|range| range.start + range.end);
            middle(a)
                .cmp(&middle(b))
                .then_with(|| a.0.iter().map(|r| r.start).cmp(b.0.iter().map(|r| r.start)))
        });
        let second = members.split_off(len / 2);
        members.shrink_to_fit();
        Self { bounds, len, content: Content::Split(Box::new([Self::build(members), Self::build(second)])) }
    }

    fn dissolve(self, members: &mut Vec<Member>) {
        match self.content {
            Content::Leaf(own) => members.extend(own),
            Content::Split(halves) => (*halves).into_iter().for_each(|half| half.dissolve(members)),
        }
    }

    fn find<'a, T>(
        &'a self,
        region: &Region,
        visit: &mut impl FnMut(usize, &'a Region) -> Option<T>,
    ) -> Option<T> {
        if !self.bounds.meets(region) {
            return None;
        }
        match &self.content {
            Content::Leaf(members) => {
                members.iter().filter(|(_, at)| at.meets(region)).find_map(|(number, at)| visit(*number, at))
            }
            Content::Split(halves) => halves.iter().find_map(|half| half.find(region, visit)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_full_scan_finds() {
        let mut random = fastrand::Rng::with_seed(4);
        for rank in 0..4 {
            let mut region =
                || Region((0..rank).map(|_| random.u64(..40)).map(|at| at..at + at % 7).collect());
            let regions: Vec<_> = (0..300).map(|_| region()).collect();
            let mut grown = RegionSet::default();
            regions.iter().for_each(|region| grown.push(region.clone()));
            for set in [grown, RegionSet::new(regions.iter().cloned())] {
                for query in (0..100).map(|_| region()) {
                    let mut found = Vec::new();
                    set.find(&query, |number, _| {
                        found.push(number);
                        None::<()>
                    });
                    found.sort();
                    assert_eq!(found, Vec::from_iter((0..300).filter(|&n| regions[n].meets(&query))));
                }
            }
        }
    }
}
