//! `zwerm allreduce --file` and `--probe`.

use std::fs;

use rustix::process::Signal;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::harness::{Ran, Sandbox, until};

const AVERAGE: &str = "allreduce --file {node}.in --out {node}.out";

/// A model whose floats are all `value`, with a counter that is `value` too.
fn save(sandbox: &Sandbox, node: &str, value: f32, shape: [usize; 2]) {
    let weights = value.to_le_bytes().repeat(shape[0] * shape[1]);
    let (bias, counter) = (
        half::bf16::from_f32(value).to_le_bytes().repeat(3),
        (value as i64).to_le_bytes(),
    );
    let tensors = [
        (
            "bias",
            TensorView::new(Dtype::BF16, vec![3], &bias).unwrap(),
        ),
        (
            "counter",
            TensorView::new(Dtype::I64, vec![], &counter).unwrap(),
        ),
        (
            "weights",
            TensorView::new(Dtype::F32, shape.to_vec(), &weights).unwrap(),
        ),
    ];
    let metadata = Some([("format".to_owned(), "pt".to_owned())].into());
    fs::write(
        sandbox.path(&format!("data/{node}.in")),
        safetensors::serialize(tensors, metadata).unwrap(),
    )
    .unwrap();
}

fn cluster_with_models() -> Sandbox {
    let sandbox = Sandbox::with_cluster(3);
    for (node, value) in [("n0", 1.0), ("n1", 2.0), ("n2", 6.0)] {
        save(&sandbox, node, value, [300, 100]);
    }
    sandbox
}

#[test]
fn floats_are_averaged_and_the_rest_of_a_file_is_kept() {
    let sandbox = cluster_with_models();
    sandbox.zwerm(AVERAGE).ok();
    for (node, counter) in [("n0", 1i64), ("n1", 2), ("n2", 6)] {
        let bytes = fs::read(sandbox.path(&format!("data/{node}.out"))).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(
            file.tensor("weights").unwrap().data(),
            3f32.to_le_bytes().repeat(30_000)
        );
        assert_eq!(
            file.tensor("bias").unwrap().data(),
            half::bf16::from_f32(3.0).to_le_bytes().repeat(3)
        );
        assert_eq!(
            file.tensor("counter").unwrap().data(),
            counter.to_le_bytes()
        );
        assert_eq!(
            SafeTensors::read_metadata(&bytes)
                .unwrap()
                .1
                .metadata()
                .as_ref()
                .unwrap()["format"],
            "pt"
        );
    }
}

#[test]
fn a_bad_file_is_named_with_its_node_and_nothing_is_written() {
    let sandbox = cluster_with_models();
    let input = sandbox.path("data/n1.in");
    let whole = fs::read(&input).unwrap();
    save(&sandbox, "n1", 2.0, [100, 300]);
    sandbox.zwerm(AVERAGE).fails(
        1,
        &[
            "n1 cannot join",
            "weights is f32[100, 300]",
            "f32[300, 100]",
        ],
    );
    save(&sandbox, "n1", f32::NAN, [300, 100]);
    sandbox
        .zwerm(AVERAGE)
        .fails(1, &["n1 has NaN in its tensor"]);
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], "cut off"),
        (&b"version https://git-lfs"[..], "Git LFS pointer"),
    ] {
        fs::write(&input, bytes).unwrap();
        sandbox.zwerm(AVERAGE).fails(1, &["on n1", "n1.in", cause]);
    }
    fs::remove_file(&input).unwrap();
    sandbox.zwerm(AVERAGE).fails(1, &["on n1", "No such file"]);

    sandbox
        .zwerm("allreduce --file ../context.toml --out x")
        .fails(4, &["outside the data roots"]);
    sandbox
        .zwerm("allreduce --file n0.in --out ../x")
        .fails(4, &["outside the data roots"]);
    sandbox
        .zwerm("allreduce --file n0.in --out n0.in")
        .fails(2, &["overwrite", "--yes"]);
    sandbox
        .zwerm("allreduce --file {node}.in --out ./n2.in")
        .fails(2, &["one of the inputs", "--yes"]);
    sandbox
        .zwerm(&format!("{AVERAGE} --nodes n0,n7"))
        .fails(1, &["no node n7"]);
    assert_eq!(fs::read_dir(sandbox.path("data")).unwrap().count(), 2);
    sandbox.zwerm(&format!("{AVERAGE} --nodes n0,n2")).ok();
}

#[test]
fn a_detached_job_can_be_waited_for() {
    let sandbox = Sandbox::with_cluster(2);
    let job = sandbox.zwerm("allreduce --probe 10MB --detach").ok();
    assert_eq!(
        sandbox.json(&format!("wait --for job={job}"))["bytes"],
        10_000_000
    );
    sandbox
        .zwerm("wait --for job=none")
        .fails(1, &["knows of a job none"]);
    sandbox
        .zwerm("allreduce --probe 900GB")
        .fails(1, &["of memory"]);
    sandbox
        .zwerm("allreduce --probe 10MB --timeout 0s")
        .fails(5, &["timed out"]);
}

#[test]
fn a_job_fails_rather_than_hangs_when_a_node_dies() {
    let sandbox = Sandbox::with_cluster(3);
    sandbox.signal_agent("n2", Signal::STOP);
    let mut command = sandbox.command("zwerm", "allreduce --probe 1MB --nodes n0,n1,n2");
    let running = std::thread::spawn(move || Ran::of(&mut command));
    until("the others are waiting", || {
        running.is_finished() || sandbox.zwerm("step list").ok().contains("probe-")
    });
    sandbox.signal_agent("n2", Signal::KILL);
    running.join().unwrap().fails(6, &["n2"]);
    until("no step is left", || {
        sandbox.zwerm("step list").ok().is_empty()
    });
    sandbox.await_states("", "n0 up, n1 up, n2 down");
    sandbox.zwerm("allreduce --probe 1MB").ok();
}
