//! No file uses one that leads back to it, and kv-core's layers use only those below.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::UseTree;
use syn::visit::{self, Visit};

type Name = Vec<String>;

/// What one file names, by its path from the crate's root.
#[derive(Default)]
struct File {
    name: Name,
    children: Vec<String>,
    used: Vec<Name>,
    passed_on: Vec<Name>,
}

impl File {
    fn resolve(&self, path: &[String]) -> Option<Name> {
        Some(match path.split_first()? {
            (first, rest) if first == "crate" => rest.to_vec(),
            (first, rest) if first == "self" => [&self.name, rest].concat(),
            (first, rest) if first == "super" => [self.name.split_last()?.1, rest].concat(),
            (first, [_, ..]) if self.children.contains(first) => [&self.name, path].concat(),
            _ => return None,
        })
    }
}

fn leaves(tree: &UseTree, above: &[String]) -> Vec<Name> {
    let below = |name: &syn::Ident| [above, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, &below(&path.ident)),
        UseTree::Name(name) => vec![below(&name.ident)],
        UseTree::Rename(name) => vec![below(&name.ident)],
        UseTree::Glob(_) => vec![above.to_vec()],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| leaves(tree, above)).collect(),
    }
}

impl Visit<'_> for File {
    /// A module that is written in place holds tests.
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        self.children.extend(module.content.is_none().then(|| module.ident.to_string()));
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let paths = Vec::from_iter(leaves(&item.tree, &[]).iter().filter_map(|p| self.resolve(p)));
        match item.vis {
            syn::Visibility::Inherited => self.used.extend(paths),
            _ => self.passed_on.extend(paths),
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names = Vec::from_iter(path.segments.iter().map(|part| part.ident.to_string()));
        self.used.extend(self.resolve(&names));
        visit::visit_path(self, path);
    }
}

fn read(root: &Path, name: Name, files: &mut BTreeMap<Name, File>) {
    let at = root.join(name.join("/"));
    let places = [at.join("lib.rs"), at.join("mod.rs"), at.with_extension("rs")];
    let text = std::fs::read_to_string(places.iter().find(|path| path.exists()).unwrap()).unwrap();
    let mut file = File { name: name.clone(), ..File::default() };
    file.visit_file(&syn::parse_file(&text).unwrap());
    for child in &file.children {
        read(root, [&name, std::slice::from_ref(child)].concat(), files);
    }
    files.insert(name, file);
}

/// The file that defines what a path names.
fn home(path: &[String], files: &BTreeMap<Name, File>) -> Name {
    let length = (0..=path.len()).rfind(|&length| files.contains_key(&path[..length])).unwrap();
    let file = &files[&path[..length]];
    let source = file.passed_on.iter().find(|source| source.last() == path.get(length));
    source
        .filter(|source| !path.starts_with(source))
        .map_or_else(|| file.name.clone(), |source| home(source, files))
}

fn uses(root: &Path) -> BTreeMap<Name, BTreeSet<Name>> {
    let mut files = BTreeMap::new();
    read(root, Name::new(), &mut files);
    let homes = |file: &File| {
        let homes = file.used.iter().map(|path| home(path, &files));
        (file.name.clone(), homes.filter(|home| *home != file.name).collect())
    };
    files.values().map(homes).collect()
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn no_crate_has_an_import_circle() {
    let roots =
        std::fs::read_dir(workspace()).unwrap().map(|entry| entry.unwrap().path().join("src"));
    let roots = Vec::from_iter(roots.filter(|root| root.join("lib.rs").exists()));
    assert!(roots.len() > 10);
    for root in roots {
        let mut left = uses(&root);
        while let Some(free) =
            left.keys().find(|file| left[*file].iter().all(|used| !left.contains_key(used)))
        {
            left.remove(&free.clone());
        }
        assert!(left.is_empty(), "{} has a circle among {:?}", root.display(), left.keys());
    }
}

#[test]
fn a_layer_of_kv_core_uses_none_above_it() {
    let layers =
        ["base", "records", "layout", "policy", "replication", "scans", "cluster", "control"];
    let height = |file: &Name| {
        layers.iter().position(|layer| Some(*layer) == file.first().map(String::as_str))
    };
    for (file, used) in uses(&workspace().join("kv-core/src")) {
        assert!(file.is_empty() || height(&file).is_some(), "{file:?} is in no layer");
        let above = used.iter().find(|used| height(used) > height(&file));
        assert_eq!(above, None, "{file:?} uses a layer above it");
    }
}
