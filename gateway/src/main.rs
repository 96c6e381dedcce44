//! Outpace: an egress gateway that keeps calls to third-party APIs inside their limits.
//! `docs/development/architecture.md` maps the modules.

mod admin;
mod budget;
mod cache;
mod cipher;
mod cli;
mod deferred;
mod dial;
mod entry;
mod handler;
mod planner;
mod proxy;
mod telemetry;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
