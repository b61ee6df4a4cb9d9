//! Decodes a text file, however an editor has saved it.

use encoding_rs::{Encoding, UTF_8};

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. The mark is dropped, and every
/// line ending becomes LF.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text.replace("\r\n", "\n").replace('\r', "\n"));
    }
    if encoding != UTF_8 {
        return Err("it is not valid UTF-16".to_owned());
    }
    let valid = &bytes[..Encoding::utf8_valid_up_to(bytes)];
    let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
    Err(format!("line {line} is not UTF-8: save the file as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let utf16: Vec<_> = "\u{feff}é\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(decode_text(&utf16).as_deref(), Ok("é\n"));
        assert_eq!(
            decode_text("\u{feff}é\r\n".as_bytes()).as_deref(),
            Ok("é\n")
        );
        assert!(decode_text(b"a\n\xe9").unwrap_err().contains("line 2"));
        let lone_surrogate = b"\xff\xfe\x00\xd8";
        assert!(decode_text(lone_surrogate).unwrap_err().contains("UTF-16"));
    }
}
