//! Makes each page the documentation of an empty module, so that its Rust runs as doc tests.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let (readme, manual) = (root.join("README.md"), root.join("docs"));
    println!("cargo::rerun-if-changed={}", manual.display());

    let mut pages = vec![readme];
    for entry in fs::read_dir(manual)? {
        pages.push(entry?.path());
    }
    let mut modules = String::new();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|it| it == "md")) {
        let name = page.file_stem().unwrap().to_string_lossy().to_lowercase().replace('-', "_");
        modules += &format!("#[doc = include_str!({page:?})]\nmod {name} {{}}\n");
    }
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("pages.rs"), modules)
}
