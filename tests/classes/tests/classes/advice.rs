//! The compiler's advice. In each file in `advice`, a line that begins `//? ` is text that the
//! compiler must say. With the feature `fixed`, the file follows that advice, and must compile.

use std::{fs, path::Path, process::Command};

#[test]
fn each_mistake_gets_advice_and_the_advice_works() {
    let (here, scratch) = (
        Path::new(env!("CARGO_MANIFEST_DIR")),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("advice"),
    );
    let cases =
        Vec::from_iter(fs::read_dir(here.join("advice")).unwrap().map(|it| it.unwrap().path()));
    let name = |case: &Path| case.file_stem().unwrap().to_str().unwrap().to_owned();
    let mut manifest = format!(
        "[workspace]\n[package]\nname = 'advice'\nedition = '2024'\n[features]\nfixed = []\n\
         [dependencies]\nanyhow = '1'\nstaunch.path = {:?}\n",
        here.join("../../crates/staunch")
    );
    for case in &cases {
        manifest += &format!(
            "[[example]]\nname = {:?}\npath = {case:?}\ncrate-type = ['lib']\n",
            name(case)
        );
    }
    fs::create_dir_all(&scratch).unwrap();
    fs::write(scratch.join("Cargo.toml"), manifest).unwrap();
    fs::copy(here.join("../../Cargo.lock"), scratch.join("Cargo.lock")).unwrap();
    let check = |arguments: &[&str]| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["check", "--offline", "--quiet", "--color=never", "--target-dir=target"]);
        let output = cargo.args(arguments).current_dir(&scratch).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };

    let (compiles, said) = check(&["--examples", "--features=fixed"]);
    assert!(compiles, "{said}");
    for case in &cases {
        let (source, (_, said)) =
            (fs::read_to_string(case).unwrap(), check(&["--example", &name(case)]));
        let advice = Vec::from_iter(source.lines().filter_map(|line| line.strip_prefix("//? ")));
        assert!(!advice.is_empty() && !said.contains("Class::Uncertain"), "{said}");
        for advice in advice {
            assert!(said.contains(advice), "{} was not told {advice:?}:\n{said}", name(case));
        }
    }
}
