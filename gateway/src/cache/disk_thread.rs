//! The one thread that uses `cache.db`. It takes requests in their order, so a read never finds what
//! an earlier request has removed.
//!
//! After any error the file is deleted and made anew. A removal may have been lost in that error, and
//! a miss is better than an outdated reply.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use outpace_cache::{CacheKey, Change, EntryUrl, SavedEntry};
use outpace_core::model::Time;
use outpace_store::sqlite::Error;
use tokio::sync::oneshot;

use super::database::{Database, Scan};
use crate::cipher::Cipher;

const COMMIT_AFTER: Duration = Duration::from_millis(500);
const COMMIT_REMOVALS_AFTER: Duration = Duration::from_millis(20);
const REOPEN_AFTER: Duration = Duration::from_secs(5);
/// A purge goes through the entries in steps, with this many other requests at most between two.
const REQUESTS_BETWEEN_STEPS: usize = 256;

type Covers = Box<dyn Fn(&EntryUrl) -> bool + Send>;
type Found = Box<dyn FnOnce(SavedEntry<&[u8]>) + Send>;

/// A request has been dealt with when its sender has been used or dropped.
pub enum Request {
    Change(Change),
    Read(CacheKey, Time, Found, oneshot::Sender<()>),
    Sync(oneshot::Sender<()>),
    Flush(oneshot::Sender<()>),
    Purge(Covers, oneshot::Sender<usize>),
    Clear,
    Position(oneshot::Sender<Option<i64>>),
    SetPosition(i64),
    EndStall,
    /// Ends the thread.
    Close(oneshot::Sender<()>),
}

#[derive(Default)]
pub struct DiskState {
    pub capacity: u64,
    pub size: AtomicU64,
    /// The replies that were read into memory.
    pub reads: AtomicU64,
    pub errors: AtomicU64,
    pub(super) queued_bytes: AtomicUsize,
    /// A request took too long, and the thread has not yet worked off those that were queued then.
    pub(super) is_stalled: AtomicBool,
    /// The queue was full.
    pub(super) has_lost_requests: AtomicBool,
}

pub struct DiskThread {
    folder: PathBuf,
    cipher: Arc<Cipher>,
    state: Arc<DiskState>,
    /// `None` after an error, until `due`.
    database: Option<Database>,
    /// When to commit, or to make a new file.
    due: Option<Instant>,
    purges: VecDeque<RunningPurge>,
    position: Option<i64>,
}

struct RunningPurge {
    covers: Covers,
    scan: Scan,
    done: oneshot::Sender<usize>,
}

impl Request {
    pub fn bytes(&self) -> usize {
        let Request::Change(Change::Put(_, saved, _)) = self else { return size_of::<Request>() };
        size_of::<Request>() + saved.parts().map(<[u8]>::len).iter().sum::<usize>()
    }
}

impl DiskThread {
    pub fn new(folder: PathBuf, cipher: Cipher, state: Arc<DiskState>) -> DiskThread {
        let (cipher, purges) = (Arc::new(cipher), VecDeque::new());
        DiskThread { folder, cipher, state, database: None, due: None, purges, position: None }
    }

    pub fn run(mut self, requests: &Receiver<Request>) {
        if let Err(error) = self.open() {
            self.fail(error);
            self.clear();
        }
        loop {
            let due = if self.purges.is_empty() { self.due } else { Some(Instant::now()) };
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            let first = match requests.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for request in first.into_iter().chain(requests.try_iter()).take(REQUESTS_BETWEEN_STEPS)
            {
                self.state.queued_bytes.fetch_sub(request.bytes(), SeqCst);
                if self.state.has_lost_requests.load(SeqCst) {
                    self.start_over(requests);
                } else if let Request::Close(_done) = request {
                    return self.finish().unwrap_or_else(|error| self.fail(error));
                } else if let Err(error) = self.serve(request) {
                    self.fail(error);
                }
            }
            if let Err(error) = self.step_purge().and_then(|()| self.do_what_is_due()) {
                self.fail(error);
            }
        }
    }

    fn open(&mut self) -> Result<(), Error> {
        let database = Database::open(&self.folder, self.state.capacity, self.cipher.clone())?;
        self.position = self.position.or(database.position()?);
        self.database = Some(database);
        self.commit()
    }

    fn clear(&mut self) {
        self.database = None;
        if let Err(error) =
            Database::remove(&self.folder).map_err(Error::from).and_then(|()| self.open())
        {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: Error) {
        self.state.errors.fetch_add(1, Relaxed);
        self.state.size.store(0, Relaxed);
        let error = match error {
            Error::Damaged(error) | Error::Other(error) => error,
            Error::Newer(version) => format!("it has format {version}, from a later release"),
        };
        tracing::warn!(error, "the disk cache cannot be used, and starts again empty");
        (self.database, self.due) = (None, Some(Instant::now() + REOPEN_AFTER));
        // If this fails, it is tried again before the file is next opened.
        let _ = Database::remove(&self.folder);
        self.purges.clear();
    }

    /// A lost request may have been a removal, of a reply on the disk or of one still in the queue.
    fn start_over(&mut self, requests: &Receiver<Request>) {
        self.state.has_lost_requests.store(false, SeqCst);
        for request in requests.try_iter() {
            self.state.queued_bytes.fetch_sub(request.bytes(), SeqCst);
        }
        self.state.is_stalled.store(false, SeqCst);
        self.fail(Error::Other("too many changes were waiting for it".into()));
    }

    fn serve(&mut self, request: Request) -> Result<(), Error> {
        match (request, &mut self.database) {
            (Request::EndStall, _) => self.state.is_stalled.store(false, SeqCst),
            (Request::Position(answer), _) => drop(answer.send(self.position)),
            (Request::SetPosition(position), _) => {
                self.position = Some(position);
                self.commit_within(COMMIT_AFTER);
            }
            (_, None) | (Request::Close(_), _) => {}
            (Request::Clear, _) => self.clear(),
            (Request::Change(change), Some(database)) => {
                database.apply(change)?;
                match () {
                    () if database.has_much_to_commit() => self.commit()?,
                    () if database.has_removals() => self.commit_within(COMMIT_REMOVALS_AFTER),
                    () => self.commit_within(COMMIT_AFTER),
                }
            }
            (Request::Read(key, now, found, _done), Some(database)) => {
                database.read(&key, now, |saved| {
                    let covers = |purge: &RunningPurge| {
                        EntryUrl::decode(saved.url).is_none_or(|url| (purge.covers)(&url))
                    };
                    if !self.purges.iter().any(covers) {
                        self.state.reads.fetch_add(1, Relaxed);
                        found(saved);
                    }
                })?;
                if database.has_transaction() {
                    self.commit_within(COMMIT_AFTER);
                }
            }
            (Request::Sync(_), Some(database)) if !database.has_removals() => {}
            (Request::Sync(_done) | Request::Flush(_done), _) => {
                // The caller goes on when `_done` is dropped, and by then a failed file must be gone.
                self.commit().unwrap_or_else(|error| self.fail(error));
            }
            (Request::Purge(covers, done), Some(database)) => {
                self.purges.push_back(RunningPurge { covers, scan: database.begin_scan()?, done });
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Error> {
        while self.database.is_some() && !self.purges.is_empty() {
            self.step_purge()?;
        }
        self.commit()
    }

    fn step_purge(&mut self) -> Result<(), Error> {
        let Some((database, purge)) = self.database.as_mut().zip(self.purges.front_mut()) else {
            return Ok(());
        };
        if database.purge_some(&mut purge.scan, &purge.covers)? {
            self.commit_within(COMMIT_AFTER);
            return Ok(());
        }
        self.commit()?;
        if let Some(RunningPurge { scan, done, .. }) = self.purges.pop_front() {
            let _ = done.send(scan.removed);
        }
        // The position may have been held back for this purge.
        self.commit_within(COMMIT_AFTER);
        Ok(())
    }

    fn do_what_is_due(&mut self) -> Result<(), Error> {
        match self.due.take_if(|due| *due <= Instant::now()) {
            Some(_) if self.database.is_none() => self.clear(),
            Some(_) => self.commit()?,
            None => {}
        }
        Ok(())
    }

    fn commit_within(&mut self, wait: Duration) {
        if self.database.is_some() {
            let latest = Instant::now() + wait;
            self.due = Some(self.due.map_or(latest, |due| due.min(latest)));
        }
    }

    fn commit(&mut self) -> Result<(), Error> {
        let Some(database) = &mut self.database else { return Ok(()) };
        // A purge from the nodes' log must be read from there again if a crash cuts it short.
        database.commit(self.position.filter(|_| self.purges.is_empty()))?;
        self.state.size.store(database.used_bytes()?, Relaxed);
        self.due = None;
        Ok(())
    }
}
