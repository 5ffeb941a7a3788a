//! Element names, which TensorFlow limits to `[A-Za-z0-9_.]`.

use std::collections::HashMap;

/// TensorFlow's converter appends `_` until a name is free. Past this many we append a number
/// instead. Otherwise, many names with the same valid form would get ever longer suffixes.
const MAX_UNDERSCORES: usize = 8;

fn is_allowed(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.'
}

pub fn is_valid(name: &str) -> bool {
    name.bytes().all(is_allowed)
}

/// The names that are taken, each with the number of variants of it that have been tried.
#[derive(Default)]
pub struct Names(HashMap<String, usize>);

impl Names {
    /// Takes `name` as it is, if it is valid and free. Returns whether it did.
    pub fn reserve(&mut self, name: &str) -> bool {
        if !is_valid(name) || self.0.contains_key(name) {
            return false;
        }
        self.0.insert(name.to_owned(), 0);
        true
    }

    /// Takes a free, valid name that resembles `name`.
    pub fn derive(&mut self, name: &str) -> String {
        let base: String =
            name.bytes().map(|byte| if is_allowed(byte) { byte.into() } else { '_' }).collect();
        let mut candidate = base.clone();
        while !self.reserve(&candidate) {
            let tried = self.0.entry(base.clone()).or_default();
            *tried += 1;
            let suffix = if *tried <= MAX_UNDERSCORES { "_".repeat(*tried) } else { format!("_{tried}") };
            candidate = format!("{base}{suffix}");
        }
        candidate
    }
}
