//! Reads a policy, a demand or a `${file:...}` from disk, up to a bound on its size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_FILE_MIB: u64 = 4;

/// A file's text, without a byte order mark.
pub fn text_of(file: &Path) -> io::Result<String> {
    let most = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(file)?.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        return Err(io::Error::other(format!("it is larger than {MAX_FILE_MIB} MiB")));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| io::Error::other("it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
