//! Outpace: an egress gateway that keeps calls to third-party APIs inside their limits.
//! `docs/architecture.md` maps the modules.

mod cache;
mod cli;
mod model;
mod policy;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
