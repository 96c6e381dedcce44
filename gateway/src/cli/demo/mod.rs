//! `outpace demo`: a mock API, a load for it, and a comparison that uses both.

mod api;
mod comparison;
mod gateway;
mod load;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    part: Option<Part>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Part {
    /// Run only the mock API, to practise on
    Api(api::Args),
    /// Send a steady load to a URL on this machine, and count the statuses of the replies
    Load(load::Args),
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match args.part {
        None => runtime.block_on(comparison::run(args.json)),
        Some(Part::Api(args)) => runtime.block_on(api::run(args)),
        Some(Part::Load(args)) => runtime.block_on(load::run(args)),
    }
}
