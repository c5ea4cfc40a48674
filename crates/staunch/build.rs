//! Turns each page in docs/ into a module of `staunch::manual`, with links that work there.

use std::{env, fs, io, path::Path};

const FOLDERS: [&str; 2] = ["docs", "docs/benchmarks"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=docs");
    let mut modules = String::new();
    // A checkout without symbolic links has no pages, and still builds.
    for folder in FOLDERS.map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if let Some(name) = module_name(&path) {
                let text = with_links_rewritten(&fs::read_to_string(&path)?, folder);
                modules += &format!("#[doc = {text:?}]\npub mod {name} {{}}\n");
            }
        }
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("manual.rs"), modules)
}

/// `None` for a file that is no page of the manual.
fn module_name(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let page = path.strip_prefix(Path::new(FOLDERS[0]).canonicalize().ok()?).ok()?.to_str()?;
    let name = page.strip_suffix(".md")?.replace(['-', '/', '\\'], "_");
    Some(name.trim_end_matches("_README").into())
}

fn with_links_rewritten(mut page: &str, folder: &Path) -> String {
    let mut rewritten = String::new();
    while let Some((before, after)) = page.split_once("](")
        && let Some((before, words)) = before.rsplit_once('[')
        && let Some((target, rest)) = after.split_once(')')
    {
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        let path = folder.join(file);
        rewritten += &if let Some(before) = before.strip_suffix('!') {
            before.to_owned() + &fs::read_to_string(path).unwrap_or_default()
        } else if let Some(name) = module_name(&path) {
            format!("{before}[{words}](../{name}/index.html#{anchor})")
        } else if file.is_empty() || file.contains("://") {
            format!("{before}[{words}]({target})")
        } else {
            // Such as an example, which is only in the repository.
            format!("{before}{words}")
        };
        page = rest;
    }
    rewritten + page
}
