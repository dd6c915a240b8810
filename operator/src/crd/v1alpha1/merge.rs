//! Merges the layers of a spec: the operator's defaults, then the resource, then a profile.

use serde_json::Value;

/// The lists that an overlay adds items to. It replaces every other list.
const APPENDED_LISTS: [&str; 9] =
    ["allow", "env", "envFrom", "imagePullSecrets", "profiles", "sidecars", "tolerations", "volumeMounts", "volumes"];

/// Merges `overlay` over `base`. Objects merge at every depth, and a `null` in `overlay` changes nothing.
pub fn merge_values(base: Value, overlay: Value) -> Value {
    match (base, overlay) {
        (base, Value::Null) => base,
        (Value::Object(mut fields), Value::Object(overlay_fields)) => {
            for (name, overlay_value) in overlay_fields {
                let merged = match (fields.remove(&name).unwrap_or_default(), overlay_value) {
                    (Value::Array(mut items), Value::Array(added)) if APPENDED_LISTS.contains(&name.as_str()) => {
                        items.retain(|item| !added.iter().any(|other| get_merge_key(other) == get_merge_key(item)));
                        items.into_iter().chain(added).collect()
                    }
                    (base_value, overlay_value) => merge_values(base_value, overlay_value),
                };
                fields.insert(name, merged);
            }
            fields.into()
        }
        (_, overlay) => overlay,
    }
}

/// An overlay's list item replaces the base's item that has the same key.
fn get_merge_key(item: &Value) -> &Value {
    item.get("mountPath").or(item.get("name")).unwrap_or(item)
}
