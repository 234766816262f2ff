//! Runs the examples small, on several numbers of ranks, as a user does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

const RANK_COUNTS: [usize; 5] = [1, 2, 3, 5, 8];

/// Where the examples are. `cargo test` builds them only when no target is named, so they could be stale.
static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let test = std::env::current_exe().unwrap();
    let directory = test.ancestors().nth(2).expect("a test is in the profile's `deps`");
    let profile = directory.file_name().filter(|&name| name != "debug").unwrap_or("test".as_ref());
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--offline", "--workspace", "--examples", "--profile"]).arg(profile);
    build.arg("--target-dir").arg(directory.parent().unwrap());
    assert!(build.status().unwrap().success(), "the examples do not build");
    directory.join("examples")
});

fn run(example: &str, ranks: usize, arguments: &[&str], directory: &Path) -> Output {
    let mut command = Command::new(EXAMPLES.join(example));
    command.args(arguments).current_dir(directory);
    command.env("UNICOMM_RANKS", ranks.to_string()).env("UNICOMM_TIMEOUT", "60s").output().unwrap()
}

/// What an example prints in a run that must pass its own check.
fn checked(example: &str, ranks: usize, arguments: &[&str], directory: &Path) -> String {
    let Output { status, stdout, stderr } = run(example, ranks, arguments, directory);
    let (text, errors) = (String::from_utf8(stdout).unwrap(), String::from_utf8_lossy(&stderr));
    let passed = status.success() && text.matches("matches a serial run").count() == 1;
    assert!(passed, "{example} {arguments:?} on {ranks} ranks ended with {status}:\n{text}{errors}");
    text
}

#[test]
fn heat_gives_the_same_residuals_and_picture_on_any_number_of_ranks() {
    // Seven rows leave ranks with one row, and with none.
    for size in [7, 41] {
        let results = RANK_COUNTS.map(|ranks| {
            let directory = tempfile::tempdir().unwrap();
            let text = checked("heat", ranks, &[&size.to_string(), "95", "plate.png"], directory.path());
            let progress: Vec<_> = text.lines().filter(|line| line.contains("residual")).collect();
            assert!(progress.len() == 10 && progress[9].contains("95 of 95"), "{text}");
            (progress.join("\n"), fs::read(directory.path().join("plate.png")).unwrap())
        });
        assert!(results.iter().all(|result| *result == results[0]), "size {size}");

        let mut picture = png::Decoder::new(std::io::Cursor::new(&results[0].1)).read_info().unwrap();
        assert_eq!(picture.info().size(), (size, size));
        let mut pixels = vec![0; picture.output_buffer_size().unwrap()];
        picture.next_frame(&mut pixels).unwrap();
        let warmed = pixels.chunks(3).filter(|&pixel| pixel != &pixels[..3]).count();
        assert!(warmed > pixels.len() / 3 / 4, "heat reached only {warmed} cells of a plate of size {size}");
    }
}

#[test]
fn cg_restarts_on_another_number_of_ranks() {
    let directory = tempfile::tempdir().unwrap();
    let solve = |ranks, arguments: &[&str]| {
        let Output { status, stdout, stderr } = run("cg", ranks, arguments, directory.path());
        let (text, errors) = (String::from_utf8(stdout).unwrap(), String::from_utf8_lossy(&stderr));
        assert!(status.success() && text.contains("matches the known solution"), "{text}{errors}");
        text
    };
    // The first two leave ranks with no cells.
    for (ranks, size) in [(2, "1"), (5, "3"), (8, "9")] {
        solve(ranks, &[size]);
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    assert!(solve(3, &["9", "kept.npy"]).contains("Wrote kept.npy"));
    assert!(!solve(4, &["9", "kept.npy"]).contains("Wrote"));
    let other_size = run("cg", 2, &["8", "kept.npy"], directory.path());
    assert!(!other_size.status.success() && String::from_utf8_lossy(&other_size.stderr).contains("kept.npy"));
}

#[test]
fn bfs_finds_the_depths_of_a_serial_search() {
    for ranks in RANK_COUNTS {
        // One vertex leaves ranks with none.
        assert!(checked("bfs", ranks, &["1"], Path::new(".")).contains("Reached 1 of 1 "));
        let text = checked("bfs", ranks, &["20000"], Path::new("."));
        assert!(text.split(' ').nth(1).unwrap().parse::<usize>().unwrap() > 19_000, "{text}");
    }
}

#[test]
fn farm_does_each_task_once_and_uses_every_rank() {
    for (ranks, limit) in RANK_COUNTS.into_iter().zip(["10000", "0", "10000", "7", "10000"]) {
        let text = checked("farm", ranks, &[limit], Path::new("."));
        assert!(limit != "10000" || text.starts_with("1229 primes"), "{text}");
        let tasks = text.split(['[', ']']).nth(1).unwrap().split(", ").map(|count| count.parse().unwrap());
        let tasks: Vec<usize> = tasks.collect();
        assert!(tasks.len() == ranks && tasks.iter().sum::<usize>() == 200 && !tasks.contains(&0), "{text}");
    }
}

#[test]
fn histogram_counts_every_throw() {
    for ranks in RANK_COUNTS {
        for throws in [0, 20_000] {
            let text = checked("histogram", ranks, &[&throws.to_string()], Path::new("."));
            let count = |line: &str| line.split_whitespace().nth(1)?.parse::<u32>().ok();
            assert_eq!(text.lines().filter_map(count).sum::<u32>(), throws, "{text}");
        }
    }
}

#[test]
fn sample_sort_shares_the_keys_out_evenly() {
    for ranks in RANK_COUNTS {
        for few in ["0", "3"] {
            checked("sample_sort", ranks, &[few], Path::new("."));
        }
        let text = checked("sample_sort", ranks, &["24000"], Path::new("."));
        let held = text.split(['[', ']']).nth(1).unwrap().split(", ").map(|count| count.parse().unwrap());
        let held: Vec<usize> = held.collect();
        assert_eq!((held.len(), held.iter().sum()), (ranks, 24_000), "{text}");
        assert!(held.iter().all(|&count| count < 30_000 / ranks), "{text}");
    }
}

#[test]
fn resilient_ends_with_the_serial_answer_whoever_is_lost() {
    let check = |ranks, arguments: &[&str], texts: &[&str]| {
        let text = checked("resilient", ranks, arguments, Path::new("."));
        assert!(texts.iter().all(|wanted| text.contains(wanted)), "{arguments:?} on {ranks} ranks:\n{text}");
    };
    check(1, &["50", "300"], &["ranks left: 1"]);
    check(2, &["50", "330"], &["Lost [0] of 2", "from step 200", "ranks left: 1"]);
    check(5, &["3", "330"], &["Lost [4] of 5", "from step 100", "Lost [0] of 4", "ranks left: 3"]);
    // Ranks 0 and 2 hold each other's copies, so both are lost.
    check(4, &["50", "150", "0@100", "2@100"], &["ranks left: 2"]);
    check(8, &["99", "150", "0@0", "1@0", "5@99", "7@149"], &["ranks left: 4"]);
}

#[test]
fn bad_arguments_are_explained_once_and_nothing_is_written() {
    let directory = tempfile::tempdir().unwrap();
    for (example, arguments, complaint) in [
        ("heat", &["0"][..], "SIZE must be"),
        ("cg", &["0"], "SIZE must be"),
        ("heat", &["8", "many"], "STEPS must be"),
        ("heat", &["8", "1", "absent/heat.png"], "PICTURE must be"),
        ("heat", &["8", "1", "heat.png", "more"], "too many"),
        ("bfs", &["0"], "VERTICES must be"),
        ("farm", &["-1"], "LIMIT must be"),
        ("histogram", &["-1"], "THROWS must be"),
        ("resilient", &["0"], "CELLS must be"),
        ("resilient", &["8", "8", "0"], "must be RANK@STEP"),
        ("sample_sort", &["99999999999"], "KEYS must be"),
    ] {
        let output = run(example, 3, arguments, directory.path());
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), errors.matches(complaint).count()), (Some(1), 1), "{errors}");
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn load_weights_reads_each_byte_on_one_rank() {
    for ranks in RANK_COUNTS {
        let Output { status, stdout, stderr } = run("load_weights", ranks, &[], Path::new("."));
        let (text, errors) = (String::from_utf8(stdout).unwrap(), String::from_utf8_lossy(&stderr));
        assert!(status.success() && text.contains("every shard matches a serial read"), "{text}{errors}");
        let share = |line: &str| line.split_once(" read ")?.1.split(' ').next()?.parse::<usize>().ok();
        let shares: Vec<_> = text.lines().filter_map(share).collect();
        assert_eq!((shares.len(), shares.iter().sum()), (ranks, 282_569), "{text}");
        assert!(shares.iter().all(|&share| share < 282_569 / ranks + 2000), "{text}");
    }
}

#[test]
fn load_weights_says_what_is_wrong_with_a_file() {
    let directory = tempfile::tempdir().unwrap();
    let model = |shape: &str| {
        let header = format!(r#"{{"w":{{"dtype":"F32","shape":{shape},"data_offsets":[0,12]}}}}"#);
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), b"twelve bytes"].concat()
    };
    let load = |contents: &[u8]| {
        fs::write(directory.path().join("model"), contents).unwrap();
        run("load_weights", 2, &["model"], directory.path())
    };
    let sound = model("[3]");
    assert!(load(&sound).status.success());
    for (contents, complaint) in [
        (&sound[..5], "it has 5 bytes"),
        (&sound[..20], "inside a header"),
        (&sound[..sound.len() - 1], "describes 12 bytes of data, and it has 11"),
        (&model("[4]"), "invalid shape"),
        (&model("[3"), "header is damaged"),
        (b"version 1 of some text", "Git LFS pointer"),
    ] {
        let Output { status, stderr, .. } = load(contents);
        let errors = String::from_utf8_lossy(&stderr);
        assert!(
            status.code() == Some(1) && errors.contains(complaint) && errors.contains("\"model\""),
            "{errors}"
        );
    }
}

#[cfg(feature = "blas")]
#[test]
fn summa_multiplies_any_size_on_any_number_of_ranks() {
    for (ranks, sizes) in
        RANK_COUNTS.into_iter().zip([&["30"][..], &["33", "1100", "7"], &["2"], &["0"], &["19", "5", "600"]])
    {
        assert!(checked("summa", ranks, sizes, Path::new(".")).contains("GFLOP/s"));
    }
}

#[test]
fn sharing_a_team_is_one_error_that_says_what_to_do() {
    let (directory, libraries) = (tempfile::tempdir().unwrap(), EXAMPLES.with_file_name("deps"));
    let is_core = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libcomm_core-") && name.ends_with(".rlib")
    };
    let built = fs::read_dir(&libraries).unwrap().map(|entry| entry.unwrap().path()).filter(is_core);
    let newest = built.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
    let source =
        "pub fn share(team: &'static comm_core::Team) { std::thread::spawn(move || team.barrier()); }";
    fs::write(directory.path().join("share.rs"), source).unwrap();
    let mut compile = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    compile.args(["share.rs", "--edition=2024", "--crate-type=lib", "--emit=metadata", "-L"]).arg(&libraries);
    compile.arg(format!("--extern=comm_core={}", newest.display())).current_dir(directory.path());
    let errors = String::from_utf8(compile.output().unwrap().stderr).unwrap();
    assert!(errors.matches("error[E0277]").count() == 1 && errors.contains("`team.duplicate()`"), "{errors}");
}
