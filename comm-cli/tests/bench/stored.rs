//! Saved runs. The samples of version 1 must never be changed, and must always open.

use std::fs;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{Outcome, shell};

pub(crate) const ONE_NODE: &str = include_str!("version-1.json");
const TWO_NODES: &str = include_str!("version-1-gpu.json");

fn show(text: &str, arguments: &str) -> Outcome {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("run.json"), text).unwrap();
    shell(folder.path(), &format!("$U bench --from run.json {arguments}"))
}

fn changed(change: impl FnOnce(&mut Value)) -> String {
    let mut record = serde_json::from_str(ONE_NODE).unwrap();
    change(&mut record);
    record.to_string()
}

/// The table's lines, with one space between cells.
fn table(text: &str, arguments: &str) -> Vec<String> {
    let out = show(text, arguments).succeeded().out;
    out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// The sample with these results instead: size, library, placement, batches and microseconds.
fn with_results(results: &[(usize, &str, &str, usize, f64)]) -> String {
    changed(|record| {
        let template = record["results"][0].clone();
        let result =
            |&(bytes, library, placement, batches, microseconds): &(usize, &str, &str, usize, f64)| {
                let mut result = template.clone();
                (result["bytes"], result["library"]) = (json!(bytes), json!(library));
                (result["placement"], result["batches"]) = (json!(placement), json!(batches));
                for key in ["lower_quartile_seconds", "median_seconds", "upper_quartile_seconds"] {
                    result[key] = json!(microseconds * 1e-6);
                }
                result
            };
        record["results"] = results.iter().map(result).collect();
    })
}

#[test]
fn version_1_opens() {
    let lines = table(ONE_NODE, "");
    assert_eq!(lines[0], "unicomm 0.1.0 against Open MPI v4.1.4, in host memory");
    assert_eq!(lines[1], "2 ranks on 1 node; a flag crosses between their cores in 168 ns");
    assert!(
        lines.contains(&"pingpong 64 KiB 152 µs 95% 431 MB/s 6.58 k/s 127 µs 0.84".to_owned()),
        "{lines:#?}"
    );
    assert_eq!(table(&format!("\u{feff}{}", ONE_NODE.replace('\n', "\r\n")), ""), lines);
    assert!(!table(ONE_NODE, "put").concat().contains("pingpong"));

    let lines = table(TWO_NODES, "");
    assert_eq!(lines[1], "3 ranks on 2 nodes over ucx; the pair is ranks 0 and 2, on two nodes");
    assert!(lines[0].ends_with("in GPU memory") && lines[2].starts_with("stand-in, "), "{lines:#?}");
}

#[test]
fn only_like_placements_are_compared() {
    let text = with_results(&[
        (1000, "unicomm", "far", 3, 4.0),
        (1000, "mpi", "far", 3, 2.0),
        (1000, "unicomm", "near", 9, 1.0),
        (1000, "mpi", "near", 9, 8.0),
        (2000, "unicomm", "near", 9, 2.0),
        (2000, "mpi", "near", 9, 4.0),
        (2000, "unicomm", "far", 9, 5.0),
        (2000, "mpi", "far", 2, 5.0),
    ]);
    let lines = table(&text, "");
    let expected = [
        "pingpong 1000 B near 1.00 µs 0% 1.00 GB/s 1.00 M/s 8.00 µs 8.00",
        "pingpong 1000 B far 4.00 µs 0% 250 MB/s 250 k/s 2.00 µs 0.50",
        "pingpong 2000 B near 2.00 µs 0% 1.00 GB/s 500 k/s 4.00 µs 2.00",
        "",
        "A ratio is MPI's latency over unicomm's: above 1, unicomm is faster.",
        "The geometric mean of 2 ratios on near cores is 4.00, and the lowest is 2.00 (pingpong 2000 B).",
        "The geometric mean of 1 ratio on far cores is 0.50, and the lowest is 0.50 (pingpong 1000 B).",
    ];
    assert_eq!(lines[lines.len() - expected.len()..], expected);
    let plot = show(&text, "--svg -").succeeded().out;
    assert!(plot.contains("On near cores<") && plot.contains(">1000 B: 8.00×<") && !plot.contains("0.50×"));
}

#[test]
fn later_additions_are_skipped_and_other_files_are_refused() {
    let later = changed(|record| {
        let mut result = record["results"][0].clone();
        (result["library"], result["joules"], record["rack"]) = (json!("nccl"), json!(1), json!({}));
        record["results"].as_array_mut().unwrap().push(result);
        record["libraries"].as_array_mut().unwrap().push(json!({ "name": "nccl" }));
    });
    assert_eq!(table(&later, ""), table(ONE_NODE, ""));
    for (text, words) in [
        (ONE_NODE[..500].to_owned(), "it is not JSON"),
        ("[]".to_owned(), "not written by `unicomm bench --json`"),
        (changed(|record| record["version"] = json!(2)), "it has version 2"),
        (changed(|record| record["results"][0]["library"] = json!("Unicomm")), "not in \"libraries\""),
        (changed(|record| record["results"] = json!([])), "has no results"),
        (changed(|record| record["results"][1]["median_seconds"] = json!(0)), "results[1]"),
        (changed(|record| record["results"][1] = record["results"][0].clone()), "results[1] repeats"),
    ] {
        show(&text, "").assert_refused(words);
    }
}

#[test]
fn text_from_a_file_stays_text_and_no_size_breaks_an_axis() {
    let hostile = "</text><script>&\u{1b}[2J\u{ffff}\n";
    let text = changed(|record| {
        (record["libraries"][1]["version"], record["nodes"][0]["cpu"]) = (json!(hostile), json!(hostile));
        (record["results"][0]["operation"], record["results"][0]["placement"]) =
            (json!(hostile), json!(hostile));
    });
    let plot = show(&text, "--svg -").succeeded().out;
    assert!(plot.contains("&lt;/text&gt;&lt;script&gt;&amp;") && !plot.contains("<script"), "{plot}");
    assert!(!(plot + &show(&text, "").succeeded().out).contains(['\u{1b}', '\u{ffff}']));

    for sizes in [[0, 1], [1, usize::MAX], [usize::MAX - 1, usize::MAX]] {
        let text = with_results(&sizes.map(|bytes| (bytes, "unicomm", "near", 3, 1.0)));
        let plot = show(&text, "--svg -").succeeded().out;
        assert!(!plot.contains("NaN") && !plot.contains("inf"), "{plot}");
    }
}
