//! Acts on what is published to a shard's nodes.

use outpace_core::budget::Resource;
use outpace_core::model::{BudgetKey, Scope};

use super::shard::Shard;
use super::wire::{self, Message};
use crate::StoreEvent;

impl Shard {
    pub(super) fn receive_message(&self, bytes: &[u8]) {
        let own = &self.node.name;
        match wire::decode(bytes) {
            Ok(Message::NodesChanged { node }) if node != own => {
                self.state.lock().handle_nodes_changed(node);
                self.hastened.notify_one();
            }
            Ok(Message::Confirm { stamp, urgent }) => {
                self.state.lock().handle_confirm(stamp, urgent);
                self.hastened.notify_one();
            }
            Ok(Message::Confirmed { by_live, by_all }) => {
                self.state.lock().handle_confirmed(by_all);
                self.confirmed.send_replace(by_live);
            }
            Ok(Message::Freed { node, partition, limit, scope, wakes_own })
                if wakes_own || node != own =>
            {
                let resource = (scope != Scope::OVERFLOW).then_some(Resource::Limit(limit, scope));
                self.notify(StoreEvent::Freed(partition, resource));
            }
            Ok(Message::Pause { node, partition, scope, pause }) => {
                let key = partition.pause(scope);
                let applied =
                    self.update(|state, now| state.handle_pause_changed(&key, pause, now));
                if applied && node != own {
                    self.notify(StoreEvent::PauseChanged(key));
                }
            }
            Ok(Message::Notice { node, partition, notice }) => {
                self.state.lock().handle_notice(&partition, *notice, node == own)
            }
            Ok(Message::Learned { record }) => {
                if let Some(BudgetKey { partition, limit, scope }) = self.receive_learned(&record) {
                    self.notify(StoreEvent::Freed(partition, Some(Resource::Limit(limit, scope))));
                }
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "news from the store was ignored"),
        }
    }
}
