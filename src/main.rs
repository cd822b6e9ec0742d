/// The system's allocator is slower here, and holds on to far more of what other threads free.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    rationd::cli::main()
}
