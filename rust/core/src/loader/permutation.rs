//! A seeded permutation of `0..len` that takes no memory per element.
//!
//! Saved loader states depend on every constant and step here. None of it may ever change.

/// Up to this length the order is a table. A Feistel network of so few bits is measurably uneven.
const TABLE_LIMIT: u64 = 256;
const ROUNDS: usize = 8;
const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

pub enum Permutation {
    Identity,
    Table(Vec<u8>),
    /// Permutes numbers of `bits` bits, and repeats that until the result is below `len`.
    Feistel {
        len: u64,
        bits: u32,
        keys: [u64; ROUNDS],
    },
}

/// SplitMix64's finalizer.
#[inline]
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// One key from several numbers, in which order matters: (seed 1, epoch 0) is not (seed 0, epoch 1).
pub fn derive_key(numbers: &[u64]) -> u64 {
    numbers.iter().fold(0, |key, &number| mix(mix(key.wrapping_add(GOLDEN_GAMMA)) ^ number))
}

impl Permutation {
    pub fn new(len: u64, mut key: u64) -> Self {
        let mut draw = || {
            key = key.wrapping_add(GOLDEN_GAMMA);
            mix(key)
        };
        if len > TABLE_LIMIT {
            return Self::Feistel { len, bits: (len - 1).ilog2() + 1, keys: std::array::from_fn(|_| draw()) };
        }
        let mut table: Vec<u8> = (0..len).map(|index| index as u8).collect();
        for last in (1..table.len()).rev() {
            table.swap(last, (draw() % (last as u64 + 1)) as usize);
        }
        Self::Table(table)
    }

    #[inline]
    pub fn at(&self, mut index: u64) -> u64 {
        match self {
            Self::Identity => index,
            Self::Table(table) => table.get(index as usize).map_or(index, |&image| image.into()),
            Self::Feistel { len, bits, keys } => loop {
                let (low_bits, high_bits) = (bits / 2, bits - bits / 2);
                let (low_mask, high_mask) = ((1 << low_bits) - 1, (1 << high_bits) - 1);
                let (mut low, mut high) = (index & low_mask, index >> low_bits);
                // Adding, where XOR is usual, lets the network reach odd permutations too.
                for [first, second] in keys.as_chunks().0 {
                    low = low.wrapping_add(mix(high ^ first)) & low_mask;
                    high = high.wrapping_add(mix(low ^ second)) & high_mask;
                }
                index = high << low_bits | low;
                if index < *len {
                    break index;
                }
            },
        }
    }
}
