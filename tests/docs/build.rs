//! Makes each page the documentation of an empty module, so that its Rust runs as doc tests.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let mut pages = vec![root.join("README.md")];
    for folder in ["docs", "tests/docs/released"].map(|folder| root.join(folder)) {
        println!("cargo::rerun-if-changed={}", folder.display());
        for entry in fs::read_dir(folder)? {
            pages.push(entry?.path());
        }
    }
    let mut modules = String::new();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|it| it == "md")) {
        let name = page.file_stem().unwrap().to_string_lossy().to_lowercase().replace('-', "_");
        modules += &format!("#[doc = include_str!({page:?})]\nmod {name} {{}}\n");
    }
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("pages.rs"), modules)
}
