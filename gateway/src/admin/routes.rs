//! The JSON API's routes. Each is added to the router and to the OpenAPI document in one step.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{get, post};
use axum::{Json, Router};
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Value, json};

use super::api::{
    Budgets, Calls, CancelOrder, DeferredCall, DismissOrder, Dismissed, Incidents, Ordered,
    PauseOrder, Pauses, ProblemDetails, PurgeOrder, Purged, Queues, ResumeOrder, Spenders, Status,
};
use super::paging::Listing;
use super::{Admin, budgets, cache, calls, incidents, pauses, queues, status};

pub fn api() -> Router<Arc<Admin>> {
    let mut api = Api::new();
    api.get::<Status, _>("/v1/status", "How this node stands", status::show, []);
    let query = [members::<Listing>(), members::<budgets::Sorting>()];
    api.get::<Budgets, _>("/v1/budgets", "Each limit, by scope", budgets::list, query);
    let query = [members::<Listing>()];
    api.get::<Spenders, _>("/v1/spenders", "Who spends most", budgets::spenders, query.clone());
    api.get::<Queues, _>("/v1/queues", "Who waits, and for what", queues::list, query.clone());
    api.get::<Pauses, _>("/v1/pauses", "What is paused", pauses::list, query);
    api.post::<PauseOrder, Ordered, _>("/v1/pauses", "Pause a scope", pauses::pause);
    api.post::<ResumeOrder, Ordered, _>("/v1/pauses/resume", "Resume a scope", pauses::resume);
    let query = [members::<Listing>(), members::<incidents::Flagged>()];
    api.get::<Incidents, _>("/v1/incidents", "Throttles received", incidents::list, query);
    api.post::<PurgeOrder, Purged, _>("/v1/cache/purge", "Drop cached replies", cache::purge);
    let query = [members::<Listing>(), members::<calls::Which>()];
    api.get::<Calls, _>("/v1/calls", "Deferred calls", calls::list, query);
    api.post::<CancelOrder, DeferredCall, _>("/v1/calls/cancel", "Cancel a call", calls::cancel);
    api.post::<DismissOrder, Dismissed, _>("/v1/calls/dismiss", "Dismiss calls", calls::dismiss);
    api.finish()
}

struct Api {
    router: Router<Arc<Admin>>,
    paths: Value,
    /// Apart, since a member that may be null is optional in a request but always in a reply.
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

impl Api {
    fn new() -> Api {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Api {
            router: Router::new(),
            paths: json!({}),
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
        }
    }

    fn get<Reply: JsonSchema, T: 'static>(
        &mut self,
        path: &str,
        summary: &str,
        handler: impl Handler<T, Arc<Admin>>,
        query: impl IntoIterator<Item = Vec<Value>>,
    ) {
        self.router = self.router.clone().route(path, get(handler));
        self.describe::<Reply>("get", path, summary)["parameters"] =
            query.into_iter().flatten().collect();
    }

    fn post<Order: JsonSchema, Reply: JsonSchema, T: 'static>(
        &mut self,
        path: &str,
        summary: &str,
        handler: impl Handler<T, Arc<Admin>>,
    ) {
        self.router = self.router.clone().route(path, post(handler));
        let schema = self.requests.subschema_for::<Order>();
        self.describe::<Reply>("post", path, summary)["requestBody"] =
            json!({ "required": true, "content": { "application/json": { "schema": schema } } });
    }

    fn describe<Reply: JsonSchema>(
        &mut self,
        method: &str,
        path: &str,
        summary: &str,
    ) -> &mut Value {
        let reply = self.replies.subschema_for::<Reply>();
        let problem = self.replies.subschema_for::<ProblemDetails>();
        let operation = &mut self.paths[path][method];
        *operation = json!({
            "operationId": method.to_owned() + &path.trim_start_matches("/v1").replace('/', "_"),
            "summary": summary,
            "responses": {
                "200": {
                    "description": "Done",
                    "content": { "application/json": { "schema": reply } },
                },
                "default": {
                    "description": "400 for bad input, 401 without the token, 403 for a token that \
                        only reads, 404 for an unknown provider, pause or call, 409 for a wait that \
                        takes `force` or a call that no longer waits, 503 without the store",
                    "content": { "application/problem+json": { "schema": problem } },
                },
            },
        });
        operation
    }

    fn finish(mut self) -> Router<Arc<Admin>> {
        let mut schemas = self.replies.take_definitions(true);
        schemas.extend(self.requests.take_definitions(true));
        let document = json!({
            "openapi": "3.1.0",
            "info": { "title": "Outpace admin API", "version": env!("CARGO_PKG_VERSION") },
            "security": [{ "token": [] }, {}],
            "paths": self.paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            },
        });
        self.router.route("/v1/openapi.json", get(Json(document)))
    }
}

/// The members of `Query`, as parameters.
fn members<Query: JsonSchema>() -> Vec<Value> {
    let schema = schemars::schema_for!(Query).to_value();
    let members = schema["properties"].as_object().into_iter().flatten();
    let parameter = |(name, schema): (_, &Value)| json!({ "name": name, "in": "query", "description": schema["description"], "schema": schema });
    members.map(parameter).collect()
}
