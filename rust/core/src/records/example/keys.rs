//! A hash table from feature names to their numbers, which hashes and compares many bytes at once.
//!
//! There is one lookup for each entry of each Example. Names differ in length, so a loop over their bytes
//! would cause branch mispredictions. A short name is therefore hashed and compared with no loop.

use std::hash::{BuildHasher, RandomState};

use crate::encoding::wire;
use crate::runtime::simd;

const HEAD_WORDS: usize = 4;
const HEAD_BYTES: usize = 8 * HEAD_WORDS;
/// The table is kept this sparse so that nearly every lookup ends at the first slot.
const SLOTS_PER_NAME: usize = 16;
const EMPTY: u32 = u32::MAX;

/// `HEAD_BYTES` bytes of ones, then as many of zeros. A slice of it is the mask for a name of any length.
static MASKS: [[u8; HEAD_BYTES]; 2] = [[0xff; HEAD_BYTES], [0; HEAD_BYTES]];

/// A name's length in one byte, and then its first bytes, padded with zeros.
///
/// A name of less than `HEAD_BYTES` is short, and its head holds all of it. The length byte of any other name is
/// `HEAD_BYTES`.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Head([u64; HEAD_WORDS]);

impl Head {
    #[inline]
    fn of(name: &[u8]) -> Self {
        let mut bytes = [0; HEAD_BYTES];
        let [len, start @ ..] = &mut bytes;
        *len = name.len().min(HEAD_BYTES) as u8;
        match name.first_chunk() {
            Some(chunk) => *start = *chunk,
            None => start.split_at_mut(name.len()).0.copy_from_slice(name),
        }
        Self(bytemuck::cast(bytes))
    }

    /// Reads a name's head from a message, at the byte of its length. Returns `None` unless the name is short.
    #[inline(always)]
    pub fn read_short(stored: &[u8; HEAD_BYTES]) -> Option<Self> {
        let [len, ..] = *stored;
        let mask_start = (HEAD_BYTES - 1).checked_sub(usize::from(len))?;
        let mask = MASKS.as_flattened().get(mask_start..)?.first_chunk::<HEAD_BYTES>()?;
        let mut words: [u64; HEAD_WORDS] = bytemuck::cast(*stored);
        for (word, mask) in words.iter_mut().zip(bytemuck::cast::<_, [u64; HEAD_WORDS]>(*mask)) {
            *word &= mask;
        }
        Some(Self(words))
    }

    #[inline(always)]
    fn equals(&self, other: &Self) -> bool {
        let mut difference = 0;
        for (own, other) in self.0.iter().zip(other.0) {
            difference |= own ^ other;
        }
        difference == 0
    }
}

pub struct KeyTable {
    names: Vec<Box<[u8]>>,
    heads: Vec<Head>,
    /// Each is a name's number, or `EMPTY`. Their count is a power of two.
    slots: Vec<u32>,
    /// Random, so that no set of names is slow in every table.
    seeds: [u64; HEAD_WORDS],
}

impl Default for KeyTable {
    fn default() -> Self {
        let random = RandomState::new();
        let seeds = std::array::from_fn(|word| random.hash_one(word));
        Self { names: Vec::new(), heads: Vec::new(), slots: vec![EMPTY; SLOTS_PER_NAME], seeds }
    }
}

impl KeyTable {
    /// The number that `add` gave this name.
    #[inline(never)]
    pub fn find(&self, name: &[u8]) -> Option<usize> {
        self.search(self.hash(name), |number| Some(**self.names.get(number)? == *name))
    }

    /// Like `find`, but faster for a short name, which must lie within `message`.
    #[inline(always)]
    pub fn find_within(&self, message: &[u8], name: &[u8]) -> Option<usize> {
        let length_at = wire::range_in(message, name).start.wrapping_sub(1);
        if let Some(stored) = message.get(length_at..).and_then(<[u8]>::first_chunk::<HEAD_BYTES>)
            && let [len, ..] = *stored
            && usize::from(len) == name.len()
            && let Some(head) = Head::read_short(stored)
        {
            return self.find_short(&head);
        }
        self.find(name)
    }

    /// Like `find`, but faster, for the head of a short name.
    #[inline(always)]
    pub fn find_short(&self, head: &Head) -> Option<usize> {
        self.search(
            self.hash_head(head),
            #[inline(always)]
            |number| Some(self.heads.get(number)?.equals(head)),
        )
    }

    /// Tries the slots from that of `hash` on. `matches` returns `None` for an `EMPTY` one, which ends the search.
    #[inline(always)]
    fn search(&self, hash: u64, matches: impl Fn(usize) -> Option<bool>) -> Option<usize> {
        let mut slot = first_slot(hash);
        loop {
            slot &= self.slots.len().wrapping_sub(1);
            let number = *self.slots.get(slot)? as usize;
            if matches(number)? {
                return Some(number);
            }
            slot += 1;
        }
    }

    /// Gives a new name the next number, counting from zero.
    pub fn add(&mut self, name: &[u8]) -> usize {
        let number = self.names.len();
        self.names.push(name.into());
        self.heads.push(Head::of(name));
        let mut unplaced = number..number + 1;
        if self.names.len() * SLOTS_PER_NAME > self.slots.len() {
            self.slots = vec![EMPTY; 2 * self.slots.len()];
            unplaced.start = 0;
        }
        unplaced.for_each(|number| self.place(number));
        number
    }

    /// The names, in the order of their numbers.
    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.names.iter().map(|name| &**name)
    }

    fn place(&mut self, number: usize) {
        let Some(name) = self.names.get(number) else { unreachable!("the name was added") };
        let mut slot = first_slot(self.hash(name));
        let mask = self.slots.len() - 1;
        loop {
            if let Some(free @ &mut EMPTY) = self.slots.get_mut(slot & mask) {
                *free = u32::try_from(number).unwrap_or_else(|_| unreachable!("the names fit in memory"));
                return;
            }
            slot = (slot & mask) + 1;
        }
    }

    #[inline]
    fn hash(&self, name: &[u8]) -> u64 {
        let mut hash = self.hash_head(&Head::of(name));
        if name.len() < HEAD_BYTES {
            return hash;
        }
        let [seed, word_seed, ..] = self.seeds;
        let (words, _) = name.get(HEAD_BYTES - 1..).unwrap_or_default().as_chunks::<8>();
        // The last word overlaps the one before it, and so needs no padding.
        for word in words.iter().chain(name.last_chunk()) {
            hash = mix(hash ^ seed, u64::from_le_bytes(*word) ^ word_seed);
        }
        hash ^ name.len() as u64
    }

    /// The dot product of the head and the seeds, as 16-bit numbers. That takes few vector instructions.
    #[inline(always)]
    fn hash_head(&self, head: &Head) -> u64 {
        u64::from(simd::dot_product(bytemuck::cast(head.0), bytemuck::cast(self.seeds)) as u32)
    }
}

/// The multiplication makes the upper half of a hash depend on all of its bits.
#[inline(always)]
fn first_slot(hash: u64) -> usize {
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
}

/// Multiplies two words, and folds the high half of the product onto the low one.
#[inline(always)]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table_of(names: &[Vec<u8>]) -> KeyTable {
        let mut table = KeyTable::default();
        for name in names {
            table.add(name);
        }
        table
    }

    #[test]
    fn names_are_found_whatever_surrounds_them() {
        let mut names = vec![Vec::new()];
        for len in 1..80 {
            names.push(vec![0; len]);
            names.extend((0..len).map(|at| [vec![0; at], vec![1], vec![0; len - at - 1]].concat()));
        }
        let table = table_of(&names);
        for (number, name) in names.iter().enumerate() {
            assert_eq!(table.find(name), Some(number));
            assert_eq!(table.find(&[name.clone(), vec![2]].concat()), None);
            for before in [&[][..], &[name.len() as u8], &[3]] {
                for following in [0, 5, 40] {
                    let message = [before, name, &vec![7; following]].concat();
                    let within = &message[before.len()..][..name.len()];
                    assert_eq!(table.find_within(&message, within), Some(number));
                }
            }
        }
    }

    #[test]
    fn names_spread_wherever_they_differ() {
        let long = "x".repeat(40);
        for (before, after) in [("", "/value"), ("value/", ""), (&*long, &*long), (&*long, "")] {
            let names: Vec<_> = (0..2000).map(|n| format!("{before}{n:04}{after}").into_bytes()).collect();
            let table = table_of(&names);
            let runs = table.slots.split(|&slot| slot == EMPTY);
            assert!(runs.map(<[u32]>::len).max() < Some(40));
        }
    }
}
