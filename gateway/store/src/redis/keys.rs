//! The names of keys and channels, and which shard keeps which scope.
//!
//! A shard is a set of budgets and pauses whose keys share a hash tag, so one script can use them all.
//! A single server has one shard. A cluster has [`CLUSTER_SHARDS`], spaced evenly over its slots. All
//! of this is part of the stored format.

use outpace_core::model::{Name, Partition, Scope, SharedStore, Topology};

/// In every key, so that a release with another layout keeps apart from this one.
pub const FORMAT_VERSION: u32 = 2;
/// It divides evenly among 2, 3, 4, 6, 8 or 12 primaries.
const CLUSTER_SHARDS: usize = 24;
const SLOTS: usize = 16_384;

/// The start of every key of one format.
#[derive(Clone)]
pub struct Prefix(String);

/// One shard's keys.
#[derive(Clone)]
pub struct ShardKeys {
    start: String,
    pub channel: String,
    pub slot: u16,
    /// Which of how many shards it is.
    place: (usize, usize),
}

impl Prefix {
    pub fn new(prefix: &str, version: u32) -> Prefix {
        Prefix(format!("{prefix}:{version}"))
    }

    /// The start of a key. Keys with the same `tag` are in one slot of a cluster.
    pub fn key(&self, tag: &str) -> String {
        format!("{}:{{{tag}}}", self.0)
    }

    /// The key of something that belongs to no shard.
    pub fn global_key(&self, name: &str) -> String {
        format!("{}:{name}", self.key("*"))
    }

    /// It names the database, since a server's databases share its channels.
    pub fn channel(&self, database: i64, name: &str) -> String {
        format!("{}:news:{database}:{name}", self.0)
    }

    /// What follows the prefix in `key`.
    pub fn strip<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.0)?.strip_prefix(':')
    }

    /// A pattern for `SCAN` that matches the prefix, and then `rest`.
    pub fn pattern(&self, rest: &str) -> String {
        let escape = |c: char| ["*?[]\\".contains(c).then_some('\\'), Some(c)];
        self.0.chars().flat_map(escape).flatten().chain([':']).chain(rest.chars()).collect()
    }
}

impl ShardKeys {
    pub fn all(settings: &SharedStore, database: i64) -> Vec<ShardKeys> {
        let prefix = Prefix::new(&settings.prefix, FORMAT_VERSION);
        let tags = match settings.topology {
            Topology::Cluster => (0..CLUSTER_SHARDS).map(cluster_tag).collect(),
            _ => vec!["budgets".into()],
        };
        let count = tags.len();
        let keys = |(index, tag): (usize, String)| ShardKeys {
            place: (index, count),
            start: prefix.key(&tag),
            channel: prefix.channel(database, &tag),
            slot: slot_of(&tag),
        };
        tags.into_iter().enumerate().map(keys).collect()
    }

    pub fn has(&self, partition: &Partition, scope: &Scope) -> bool {
        shard_of(self.place.1, partition, scope) == self.place.0
    }

    pub fn nodes(&self) -> String {
        format!("{}:nodes", self.start)
    }

    /// What the names of a partition's keys start with.
    pub fn partition(&self, partition: &Partition) -> String {
        format!("{}:{partition}:", self.start)
    }

    pub fn for_heartbeat(&self) -> Vec<String> {
        vec![self.nodes(), format!("{}:members", self.start)]
    }

    /// Every key that a run may use, if it has these `tables` beside those of pauses and notices. See
    /// `lua/table.lua`.
    pub fn for_run<'a>(
        &self,
        partition: &Partition,
        tables: impl IntoIterator<Item = &'a Name>,
    ) -> Vec<String> {
        let start = self.partition(partition);
        let tables = tables.into_iter().map(Name::as_str).chain(["pauses", "notices"]);
        let keys =
            tables.flat_map(|name| [format!("{start}{name}"), format!("{start}index:{name}")]);
        [self.nodes()].into_iter().chain(keys).collect()
    }
}

/// The table of one limit's meters.
pub fn meters_table(limit: &str) -> Name {
    compact_str::format_compact!("meters:{limit}")
}

/// Which of `shards` keeps `scope`. All scopes of one account are together, and so are all those of a
/// partition that name no account. No policy has a say in it, so no reload moves anything.
pub fn shard_of(shards: usize, partition: &Partition, scope: &Scope) -> usize {
    if shards == 1 {
        return 0;
    }
    let account = scope.as_str().split(',').find(|pair| pair.starts_with("account="));
    let mut hash = crc16::State::<crc16::XMODEM>::new();
    hash.update(partition.as_str().as_bytes());
    hash.update(account.unwrap_or_default().as_bytes());
    // The last bits of a CRC follow the text's too closely to spread numbered accounts.
    (usize::from(hash.get().wrapping_mul(40_503)) * shards) >> u16::BITS
}

/// The slot of the keys that have `tag`.
pub fn slot_of(tag: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS as u16
}

/// The first numbered tag whose slot is in the middle third of this shard's part of the slots.
fn cluster_tag(shard: usize) -> String {
    let third = |tag: &String| usize::from(slot_of(tag)) * CLUSTER_SHARDS * 3 / SLOTS;
    let mut tags = (0..).map(|number| format!("budgets-{shard}-{number}"));
    tags.find(|tag| third(tag) == shard * 3 + 1).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use outpace_core::testing::{account, api};

    use super::*;

    #[test]
    fn accounts_spread_evenly_over_three_primaries_however_they_are_named() {
        let names: [fn(u64) -> String; 3] = [
            |number| number.to_string(),
            |number| format!("customer-{number:05}"),
            |number| format!("{:012x}", fastrand::Rng::with_seed(number).u64(..) >> 16),
        ];
        let slots: Vec<_> = (0..CLUSTER_SHARDS).map(|it| slot_of(&cluster_tag(it))).collect();
        for name in names {
            let mut counts = [0; 3];
            for number in 0..1000 {
                let shard = shard_of(CLUSTER_SHARDS, &api(), &account(&name(number)));
                counts[usize::from(slots[shard]) * 3 / SLOTS] += 1;
            }
            assert!(counts.iter().all(|count| (290..=375).contains(count)), "{counts:?}");
        }
    }

    #[test]
    fn where_a_scope_is_kept_never_changes() {
        let shard = |scope: &str| shard_of(CLUSTER_SHARDS, &api(), &Scope::from_stored(scope));
        let scopes = ["", "route=search", "account=a", "account=a,pool=search", "account=b"];
        assert_eq!(scopes.map(shard), [6, 6, 5, 5, 12]);
        assert_eq!([0, 23].map(cluster_tag), ["budgets-0-166", "budgets-23-58"]);
    }
}
