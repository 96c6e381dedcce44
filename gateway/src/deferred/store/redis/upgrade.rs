//! Moves the calls of format 1 into the present one. The store gives out its link only once that
//! format's nodes are shut out. Each call moves in one step, so nodes may do this together.

use outpace_core::model::Time;
use outpace_store::StoreResult;
use outpace_store::redis::{Link, cmd};

use super::wire::Step;
use super::{RedisCallStore, TAG};

const CALLS_AT_ONCE: usize = 100;

impl RedisCallStore {
    pub(super) async fn upgrade(&self, link: &Link, now: Time) -> StoreResult<()> {
        let old = link.prefix_of_format(1);
        if !link.query::<bool>(cmd("EXISTS").arg(old.key(TAG))).await? {
            return Ok(());
        }
        let keys = link.scan(&old.pattern(&format!("{{\\{TAG}}}:*"))).await?;
        let start = format!("{}:call:", old.key(TAG));
        let references: Vec<_> = keys.iter().filter_map(|key| key.strip_prefix(&start)).collect();
        for references in references.chunks(CALLS_AT_ONCE) {
            self.send_now(link, &Step::Import { references }, None, now).await?;
        }
        self.send_now(link, &Step::FinishImport {}, None, now).await?;
        for keys in keys.chunks(CALLS_AT_ONCE) {
            link.query::<u64>(cmd("UNLINK").arg(keys)).await?;
        }
        Ok(())
    }
}
