//! The `checkpoint` file of a training folder, in protobuf's text form:
//!
//! ```text
//! model_checkpoint_path: "model.ckpt-1000"
//! all_model_checkpoint_paths: "model.ckpt-900"
//! ```

use crate::Result;

pub const NAME: &str = "checkpoint";
pub const MAX_BYTES: u64 = 16 << 20;

const LATEST: &str = "model_checkpoint_path";

/// Whether a file that starts so is a state file.
pub fn starts_like_state(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let is_text = !text.chars().any(|letter| letter.is_control() && !letter.is_whitespace());
    is_text && text.contains(LATEST)
}

/// The path of the latest checkpoint.
pub fn latest(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).map_err(|_| err!(Format, "the state file is not UTF-8 text"))?;
    let mut latest = None;
    for (line, number) in text.trim_start_matches('\u{feff}').split(['\n', '\r']).zip(1..) {
        let Some((LATEST, value)) = line.split_once(':').map(|(key, value)| (key.trim(), value.trim()))
        else {
            continue;
        };
        let malformed = || err!(Format, "line {number} of the state file should read {LATEST}: \"<path>\"");
        let path = unquote(value).and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(malformed)?;
        let agrees = latest.as_ref().is_none_or(|earlier| *earlier == path);
        ensure!(agrees, Format, "the state file gives two different values of {LATEST}");
        latest = Some(path);
    }
    latest.filter(|path| !path.is_empty()).ok_or_else(|| err!(Format, "the state file gives no {LATEST}"))
}

/// A quoted string with C's escapes. Only a comment may follow it.
fn unquote(value: &str) -> Option<Vec<u8>> {
    let (&quote @ (b'"' | b'\''), mut rest) = value.as_bytes().split_first()? else { return None };
    let mut text = Vec::new();
    loop {
        match *rest.split_off_first()? {
            byte if byte == quote => break,
            b'\\' => text.push(match rest.first()? {
                b'0'..=b'7' => take_number(&mut rest, 8, 3)?,
                _ => match *rest.split_off_first()? {
                    b'x' => take_number(&mut rest, 16, 2)?,
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    itself @ (b'\\' | b'"' | b'\'' | b'?') => itself,
                    _ => return None,
                },
            }),
            byte => text.push(byte),
        }
    }
    matches!(rest.trim_ascii().first(), None | Some(b'#' | b',' | b';')).then_some(text)
}

fn take_number(rest: &mut &[u8], radix: u32, most_digits: usize) -> Option<u8> {
    let count = rest.iter().take(most_digits).take_while(|&&byte| char::from(byte).is_digit(radix)).count();
    u8::from_str_radix(str::from_utf8(rest.split_off(..count)?).ok()?, radix).ok()
}
