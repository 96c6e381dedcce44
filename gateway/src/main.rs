//! Outpace: an egress gateway that keeps calls to third-party APIs inside their limits.
//! `docs/architecture.md` maps the modules.

mod admin;
mod admission;
mod budget;
mod cache;
mod cli;
mod deferred;
mod dial;
mod entry;
mod model;
mod policy;
mod proxy;
mod runner;
mod scan;
mod store;
mod telemetry;
#[cfg(test)]
mod testing;
mod throttle;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
