//! Joins the modules in `lua/` into scripts.

use std::sync::LazyLock;

pub struct Script {
    text: String,
    hash: String,
}

/// Each module's name and text. A script runs all its text each time, so a `lazy` module is set up
/// only when it is first used.
macro_rules! modules {
    ($($how:ident $name:ident: $file:literal),* $(,)?) => {
        concat!(
            $("local ", stringify!($name), "\n",)*
            include_str!("lua/modules.lua"),
            $(stringify!($name), " = ", stringify!($how), "(function()\n", include_str!($file), "end)\n",)*
        )
    };
}

const NODES: &str = modules!(eager Batch: "lua/batch.lua", eager Nodes: "lua/nodes.lua");

const BUDGETS: &str = modules!(
    eager Usage: "lua/usage.lua",
    eager Table: "lua/table.lua",
    eager Limits: "lua/limits.lua",
    eager Log: "lua/log.lua",
    lazy Bucket: "lua/bucket.lua",
    lazy ProviderCount: "lua/provider_count.lua",
    lazy Slots: "lua/slots.lua",
    eager Meter: "lua/meter.lua",
    lazy Correction: "lua/correction.lua",
    eager Turns: "lua/turns.lua",
    lazy Allotments: "lua/allotments.lua",
    lazy Shares: "lua/shares.lua",
    eager Notice: "lua/notice.lua",
    eager Partition: "lua/partition.lua",
    lazy Pause: "lua/pause.lua",
    lazy Take: "lua/take.lua",
    lazy InOrder: "lua/in_order.lua",
    lazy Learned: "lua/learned.lua",
    lazy Upkeep: "lua/upkeep.lua",
);

pub static HEARTBEAT: LazyLock<Script> =
    LazyLock::new(|| Script::new([NODES, include_str!("lua/heartbeat.lua")].concat()));

pub static OPERATIONS: LazyLock<Script> =
    LazyLock::new(|| Script::new([NODES, BUDGETS, include_str!("lua/operations.lua")].concat()));

pub static IMPORT: LazyLock<Script> =
    LazyLock::new(|| Script::new([NODES, BUDGETS, include_str!("lua/import.lua")].concat()));

impl Script {
    pub fn new(text: impl Into<String>) -> Script {
        let text = text.into();
        Script { hash: redis::Script::new(&text).get_hash().to_owned(), text }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }
}
