//! Which route a method and path belong to: a trie of path segments.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use http::Method;

use super::names::is_name;
use super::path::routing_path;
use crate::model::Name;

const MAX_SEGMENTS: usize = 64;

/// One entry of a route's `match`.
pub(super) struct RoutePattern {
    /// If it is empty, any method matches.
    methods: Vec<Method>,
    segments: Vec<Segment>,
    /// The pattern ends in `**`.
    open: bool,
}

enum Segment {
    Literal(Name),
    /// `*` or `{capture}`, with the text around it.
    Variable {
        before: Name,
        capture: Option<Name>,
        after: Name,
    },
}

/// Maps each pattern to a number that is given on insertion.
#[derive(Default)]
pub(super) struct RouteTree {
    literals: HashMap<Name, RouteTree>,
    /// Segments with a `*` or a capture, by the length of their fixed text and then by that text.
    /// The longest comes first, since it is the most specific.
    variables: BTreeMap<Reverse<FixedBytes>, HashMap<Name, RouteTree>>,
    ending: Methods,
    open: Methods,
}

/// How many bytes of a segment are fixed: in all, and before its variable part.
type FixedBytes = (usize, usize);

#[derive(Default)]
struct Methods(Vec<(Option<Method>, usize)>);

impl RoutePattern {
    pub fn parse(text: &str) -> Result<RoutePattern, &'static str> {
        let start = text.find('/').ok_or("write it like \"GET /items/{id}\"")?;
        let (methods, path) = text.split_at(start);
        if methods.ends_with(|last: char| !last.is_whitespace()) {
            return Err("its path must begin with a slash, and name no host");
        }
        if path.contains(['?', '#', ' ']) {
            return Err("a route matches a path, with no query and no spaces");
        }
        let words = methods.split(['|', ',', ' ', '\t']).filter(|word| !matches!(*word, "" | "*"));
        let methods = words.map(method).collect::<Result<_, _>>()?;
        let path = routing_path(path);
        let mut parts: Vec<&str> = segments(&path).collect();
        let open = parts.pop_if(|last| *last == "**").is_some();
        if parts.len() > MAX_SEGMENTS {
            return Err("it has more than 64 segments");
        }
        let segments = parts.into_iter().map(Segment::parse).collect::<Result<_, _>>()?;
        let pattern = RoutePattern { methods, segments, open };
        let twice = |name| pattern.captures().filter(|other| *other == name).count() > 1;
        if pattern.captures().any(twice) {
            return Err("two of its captures have one name");
        }
        Ok(pattern)
    }

    pub fn captures(&self) -> impl Iterator<Item = &Name> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Variable { capture, .. } => capture.as_ref(),
            Segment::Literal(_) => None,
        })
    }

    /// The text that `{name}` captured in `path`, which must be normalised and match this pattern. With
    /// `keeps_verb`, a custom verb that follows the capture is part of it.
    pub fn capture<'a>(&self, name: &str, path: &'a str, keeps_verb: bool) -> Option<&'a str> {
        self.segments.iter().zip(segments(path)).find_map(|(segment, text)| match segment {
            Segment::Variable { before, capture: Some(capture), after } if capture == name => {
                let after = if keeps_verb && after.starts_with(':') { "" } else { after };
                text.get(before.len()..text.len().checked_sub(after.len())?)
            }
            _ => None,
        })
    }

    pub fn takes(&self, method: &Method) -> bool {
        self.methods.is_empty() || self.methods.contains(method)
    }

    /// Whether a capture is followed by a custom verb, as in `/models/{model}:predict`.
    pub fn has_verb(&self) -> bool {
        self.segments.iter().any(|segment| {
        matches!(segment, Segment::Variable { capture: Some(_), after, .. } if after.starts_with(':'))
    })
    }

    /// Of two patterns that match a call, the greater wins, as in [`RouteTree::find`].
    pub fn specificity(&self) -> impl Ord {
        let ranks = self.segments.iter().map(|segment| match segment {
            Segment::Literal(_) => (2, 0, 0),
            Segment::Variable { before, after, .. } => {
                (1, before.len() + after.len(), before.len())
            }
        });
        let end = (if self.open { 0 } else { 3 }, 0, 0);
        (ranks.chain([end]).collect::<Vec<_>>(), !self.methods.is_empty())
    }

    /// Whether some call matches both patterns, and this one would win it or tie.
    pub fn takes_calls_from(&self, other: &RoutePattern) -> bool {
        let methods = self.methods.is_empty()
            || other.methods.is_empty()
            || self.methods.iter().any(|method| other.methods.contains(method));
        let reaches = |one: &RoutePattern, far: &RoutePattern| {
            one.open || one.segments.len() >= far.segments.len()
        };
        methods
            && reaches(self, other)
            && reaches(other, self)
            && self.segments.iter().zip(&other.segments).all(|(one, other)| one.overlaps(other))
            && self.specificity() >= other.specificity()
    }

    /// Whether some path below `root` could match.
    pub fn reaches_below(&self, root: &str) -> bool {
        segments(root).enumerate().all(|(index, text)| match self.segments.get(index) {
            Some(Segment::Literal(literal)) => literal == text,
            Some(Segment::Variable { .. }) => true,
            None => self.open,
        })
    }
}

/// Accepts only methods that are in real use, because a misspelt one would silently never match.
fn method(word: &str) -> Result<Method, &'static str> {
    const KNOWN: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY MERGE PURGE SEARCH \
        REPORT PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK LINK UNLINK";
    let known = KNOWN.split(' ').find(|known| known.eq_ignore_ascii_case(word));
    known.and_then(|known| known.parse().ok()).ok_or("its method is unknown")
}

/// Empty segments are skipped, as many servers skip them, so `//search/` costs what `/search` does.
fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !segment.is_empty())
}

impl Segment {
    fn overlaps(&self, other: &Segment) -> bool {
        match (self, other) {
            (Segment::Literal(one), Segment::Literal(other)) => one == other,
            (Segment::Literal(text), Segment::Variable { before, after, .. }) => {
                text.starts_with(before.as_str()) && text.ends_with(after.as_str())
            }
            (Segment::Variable { .. }, Segment::Literal(_)) => other.overlaps(self),
            (
                Segment::Variable { before, after, .. },
                Segment::Variable { before: start, after: end, .. },
            ) => {
                before.bytes().zip(start.bytes()).all(|(one, other)| one == other)
                    && after.bytes().rev().zip(end.bytes().rev()).all(|(one, other)| one == other)
            }
        }
    }
    fn parse(text: &str) -> Result<Segment, &'static str> {
        const MARKS: [char; 3] = ['*', '{', '}'];
        if !text.contains(MARKS) {
            return Ok(Segment::Literal(text.into()));
        }
        if text.contains("**") {
            return Err("** can only be the whole of the last segment");
        }
        let starred = text.split_once('*').map(|(before, after)| (before, None, after));
        let braced = text.split_once('{').and_then(|(before, rest)| {
            let (name, after) = rest.split_once('}')?;
            is_name(name).then(|| (before, Some(name.into()), after))
        });
        match starred.or(braced) {
            Some((before, capture, after)) if !before.contains(MARKS) && !after.contains(MARKS) => {
                Ok(Segment::Variable { before: before.into(), capture, after: after.into() })
            }
            _ => Err("a segment can have one * or one {name}"),
        }
    }
}

impl RouteTree {
    /// If another pattern matches exactly the same calls, the error is its number.
    pub fn insert(&mut self, pattern: &RoutePattern, number: usize) -> Result<(), usize> {
        let end = pattern.segments.iter().fold(self, |tree, segment| match segment {
            Segment::Literal(text) => tree.literals.entry(text.clone()).or_default(),
            Segment::Variable { before, after, .. } => {
                let fixed = Reverse((before.len() + after.len(), before.len()));
                tree.variables.entry(fixed).or_default().entry(before.clone() + after).or_default()
            }
        });
        let slot = if pattern.open { &mut end.open } else { &mut end.ending };
        if pattern.methods.is_empty() {
            return slot.insert(None, number);
        }
        pattern.methods.iter().try_for_each(|method| slot.insert(Some(method.clone()), number))
    }

    /// The most specific pattern for a normalised `path`. Segments are compared from the left: a
    /// literal beats a variable, which beats `**`.
    pub fn find(&self, method: &Method, path: &str) -> Option<usize> {
        let path = path.trim_start_matches('/');
        let deeper = if path.is_empty() {
            self.ending.find(method)
        } else {
            let (segment, rest) = path.split_once('/').unwrap_or((path, ""));
            let variables = self.variables.iter().filter_map(|(Reverse(lengths), trees)| {
                let (fixed, before) = *lengths;
                let varies = segment.len().checked_sub(fixed).filter(|bytes| *bytes > 0)?;
                trees.get(&(Name::new(segment.get(..before)?) + segment.get(before + varies..)?))
            });
            let mut candidates = self.literals.get(segment).into_iter().chain(variables);
            candidates.find_map(|tree| tree.find(method, rest))
        };
        deeper.or_else(|| self.open.find(method))
    }
}

impl Methods {
    fn insert(&mut self, method: Option<Method>, number: usize) -> Result<(), usize> {
        if let Some(other) = self.get(method.as_ref()) {
            return Err(other);
        }
        self.0.push((method, number));
        Ok(())
    }

    /// Providers count a HEAD as they count the GET.
    fn find(&self, method: &Method) -> Option<usize> {
        let as_get = || (method == Method::HEAD).then(|| self.get(Some(&Method::GET)))?;
        self.get(Some(method)).or_else(as_get).or_else(|| self.get(None))
    }

    fn get(&self, method: Option<&Method>) -> Option<usize> {
        self.0.iter().find(|(known, _)| known.as_ref() == method).map(|(_, number)| *number)
    }
}
