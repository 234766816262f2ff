//! Prints the path of the stand-in for libcuda, for tests that are not written in Rust.

fn main() {
    if let Some(library) = comm_test::gpu::stand_in::library() {
        println!("{}", library.display());
    }
}
