//! The sources keep to the layers that `docs/architecture.md` draws.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::project_path;

/// Fixtures for unit tests, which any layer's tests may use.
const FIXTURES: &str = "testing";

fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(project_path("docs/architecture.md")).unwrap();
    let drawing = page.split("```text\n").nth(1).unwrap().split("```").next().unwrap();
    let rows = drawing.lines().enumerate();
    rows.flat_map(|(row, line)| line.split_whitespace().map(move |name| (name.into(), row)))
        .collect()
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|ending| ending == "rs")).collect()
}

/// The top-level modules that `source` names, from a file `depth` modules below the root.
fn imports(source: &str, depth: usize) -> BTreeSet<String> {
    let climb = format!("use {}", "super::".repeat(depth));
    let outside_tests = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let paths = source.split("crate::").skip(1).chain(outside_tests.split(&climb).skip(1));
    paths.flat_map(first_segments).collect()
}

/// `a` from `a::b`, and `a` and `c` from `{a::{b}, c}`.
fn first_segments(path: &str) -> Vec<String> {
    let word = |text: &str| -> String {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    if !path.starts_with('{') {
        return vec![word(path)];
    }
    let (mut open, mut found) = (0, Vec::new());
    for (at, sign) in path.match_indices(['{', ',', '}']) {
        open += i32::from(sign == "{") - i32::from(sign == "}");
        match open {
            0 => break,
            1 if sign != "}" => found.push(word(&path[at + 1..])),
            _ => {}
        }
    }
    found.retain(|name| !name.is_empty());
    found
}

#[test]
fn each_module_imports_only_from_the_rows_above_it() {
    let (rows, root) = (rows(), project_path("gateway/src"));
    let (mut seen, mut breaches) = (BTreeSet::new(), Vec::new());
    for path in sources(&root) {
        let inside = path.strip_prefix(&root).unwrap().with_extension("");
        let module = inside.iter().next().unwrap().to_str().unwrap().to_owned();
        if module == "main" || module == FIXTURES {
            continue;
        }
        let row = *rows.get(&module).unwrap_or_else(|| panic!("{module} is in no row"));
        let depth = inside.iter().filter(|part| *part != "mod").count();
        for import in imports(&fs::read_to_string(&path).unwrap(), depth) {
            let above = rows.get(&import).is_some_and(|other| *other < row);
            if !above && import != module && import != FIXTURES {
                breaches.push(format!("{} imports {import}", inside.display()));
            }
        }
        seen.insert(module);
    }
    assert_eq!(breaches, [""; 0]);
    assert!(seen.iter().eq(rows.keys()), "the drawing names a module that is gone");
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let source = "use crate::a::B;\nuse crate::{c::{D, E}, f,\n};\nuse super::super::g::H;\n\
                  use super::i;\nfn j() { crate::k::l() }";
    assert!(imports(source, 2).iter().eq(["a", "c", "f", "g", "k"]));
}
