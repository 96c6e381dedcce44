//! The tree that a YAML file is parsed into.

/// A YAML value. Scalars stay text until the key that holds them says what they are, so a
/// password of `007` keeps its zeros and a variable can stand for a number.
#[derive(Clone, Default)]
pub struct Node {
    /// The line of the value's key, or of the value if it has no key. `None` if it came from a
    /// preset.
    pub line: Option<usize>,
    pub value: Content,
}

#[derive(Clone, Default)]
pub enum Content {
    #[default]
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Content::Null)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn entries(&self) -> &[(String, Node)] {
        match &self.value {
            Content::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn entries_mut(&mut self) -> &mut [(String, Node)] {
        match &mut self.value {
            Content::Map(entries) => entries,
            _ => &mut [],
        }
    }

    /// A list's items. Null counts as an empty list, and any other value as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Content::Null => &[],
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn items_mut(&mut self) -> &mut [Node] {
        match self.value {
            Content::Null => &mut [],
            Content::List(ref mut items) => items,
            _ => std::slice::from_mut(self),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.position(key).map(|index| &self.entries()[index].1)
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        self.position(key).map(|index| &mut self.entries_mut()[index].1)
    }

    /// The value of `key`, which is added as a null if the node, or the key, is not there yet.
    pub fn entry(&mut self, key: &str) -> &mut Node {
        let index = self.position(key).unwrap_or_else(|| {
            let entries = [self.entries(), &[(key.into(), Node::default())]].concat();
            self.value = Content::Map(entries);
            self.entries().len() - 1
        });
        &mut self.entries_mut()[index].1
    }

    pub fn remove(&mut self, key: &str) -> Option<Node> {
        match (self.position(key), &mut self.value) {
            (Some(index), Content::Map(entries)) => Some(entries.remove(index).1),
            _ => None,
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str, &Node) -> bool) {
        if let Content::Map(entries) = &mut self.value {
            entries.retain(|(key, node)| keep(key, node));
        }
    }

    /// The line of the deepest node along `path` that came from the policy's own file.
    pub fn line_of(&self, path: &[String]) -> Option<usize> {
        let Some((step, rest)) = path.split_first() else { return self.line };
        let item = || self.items().get(step.parse::<usize>().ok()?);
        self.get(step).or_else(item).and_then(|child| child.line_of(rest)).or(self.line)
    }

    /// Whether the policy's own file has the key at `path`.
    pub fn is_written(&self, path: &[String]) -> bool {
        path.iter()
            .try_fold(self, |node, key| node.get(key))
            .is_some_and(|node| node.line.is_some())
    }

    /// Finds `key` in any letter case, and prefers an exact match.
    fn position(&self, key: &str) -> Option<usize> {
        let keys = || self.entries().iter().map(|(known, _)| known);
        let exact = keys().position(|known| known == key);
        exact.or_else(|| keys().position(|known| known.eq_ignore_ascii_case(key)))
    }
}
