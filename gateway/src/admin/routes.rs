//! The JSON API's routes. Each is added to the router and to the OpenAPI document in one step, and
//! the document takes its schemas from the handler's own types.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use outpace_core::policy::Suggestion;
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::access::LOOK_UP_PATH;
use super::api::{ProblemDetails, Status};
use super::paging::ListQuery;
use super::problem::{JsonBody, QueryParams, Result};
use super::state::{Admin, off_thread};
use super::{
    accounts, budgets, cache, calls, incidents, learned, pauses, queues, status, suggestion, usage,
};

pub fn api() -> Router<Arc<Admin>> {
    let mut api = ApiBuilder::new();
    api.router = api.router.route("/v1/status", get(status::show));
    api.describe::<Status>("get", "/v1/status", "How this node stands")["parameters"] = json!([]);
    api.list("/v1/budgets", "Each limit, by scope", budgets::list);
    api.list("/v1/spenders", "Who spends most", budgets::spenders);
    api.router = api.router.route("/v1/usage", get(usage::show));
    let operation = api.describe::<usage::Usage>(
        "get",
        "/v1/usage",
        "Calls and what they used, from the history",
    );
    operation["parameters"] = parameters::<usage::UsageOptions>().into();
    operation["responses"]["200"]["content"]["text/csv"] =
        json!({ "schema": { "type": "string" } });
    api.list("/v1/queues", "Who waits, and for what", queues::list);
    api.list("/v1/pauses", "What is paused", pauses::list);
    api.post("/v1/pauses", "Pause a scope", |admin, from, request| {
        off_thread(admin, async move |admin| pauses::pause(admin, from, request).await)
    });
    api.post(
        "/v1/pauses/resume",
        "Resume a scope, and clear its observed counts",
        |admin, from, request| {
            off_thread(admin, async move |admin| pauses::resume(admin, from, request).await)
        },
    );
    api.post(
        "/v1/learned/forget",
        "Forget what has been learned of a scope's limits",
        |admin, from, request| {
            off_thread(admin, async move |admin| learned::forget(admin, from, request).await)
        },
    );
    api.post(
        LOOK_UP_PATH,
        "Find the account of an API key; the read token may",
        |admin, from, request| {
            off_thread(admin, async move |admin| accounts::look_up(admin, from, request).await)
        },
    );
    api.list("/v1/incidents", "Throttles received", incidents::list);
    api.post("/v1/cache/purge", "Drop cached replies", cache::purge);
    api.list("/v1/calls", "Deferred calls", calls::list);
    api.post("/v1/calls/cancel", "Cancel a call", calls::cancel);
    api.post("/v1/calls/dismiss", "Dismiss calls", calls::dismiss);
    api.router = api.router.route("/v1/suggestion", get(suggestion::show));
    api.describe::<Suggestion>("get", "/v1/suggestion", "A policy for what has been seen")["parameters"] =
        json!([]);
    api.finish()
}

struct ApiBuilder {
    router: Router<Arc<Admin>>,
    paths: Value,
    /// Requests and replies need a generator each: an `Option` may be left out of a request, but is
    /// always present in a reply.
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

impl ApiBuilder {
    fn new() -> ApiBuilder {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        ApiBuilder {
            router: Router::new(),
            paths: json!({}),
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
        }
    }

    /// Adds a list, whose handler runs [`off_thread`]. `Options` are the parameters that it takes
    /// besides those of every list.
    fn list<Options, Reply, F>(&mut self, path: &str, summary: &str, handler: F)
    where
        Options: DeserializeOwned + JsonSchema + Send + 'static,
        Reply: Serialize + JsonSchema + Send + 'static,
        F: AsyncFn(&Admin, ListQuery, Options) -> Result<Reply>,
        F: Copy + Send + Sync + 'static,
    {
        let run = move |State(admin), QueryParams(query), QueryParams(options)| {
            off_thread(admin, async move |admin| handler(admin, query, options).await.map(Json))
        };
        self.router = self.router.clone().route(path, get(run));
        let parameters = [parameters::<ListQuery>(), parameters::<Options>()].concat();
        self.describe::<Reply>("get", path, summary)["parameters"] = parameters.into();
    }

    /// Adds an action. Its handler is given the client's address, for the log.
    fn post<Request, Reply, F>(
        &mut self,
        path: &str,
        summary: &str,
        handler: fn(Arc<Admin>, IpAddr, Request) -> F,
    ) where
        Request: DeserializeOwned + JsonSchema + Send + 'static,
        Reply: Serialize + JsonSchema + 'static,
        F: Future<Output = Result<Reply>> + Send + 'static,
    {
        let run = move |State(admin), from: ConnectInfo<SocketAddr>, JsonBody(request)| async move {
            handler(admin, from.ip(), request).await.map(Json)
        };
        self.router = self.router.clone().route(path, post(run));
        let schema = self.requests.subschema_for::<Request>();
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
                        takes `force`, a call that no longer waits or a pause of a provider that \
                        is only watched, 503 without the store",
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

/// The fields of `Query`, as OpenAPI query parameters.
fn parameters<Query: JsonSchema>() -> Vec<Value> {
    let schema = schemars::schema_for!(Query).to_value();
    let members = schema["properties"].as_object().into_iter().flatten();
    let parameters = members.map(|(name, schema)| {
        let description = &schema["description"];
        json!({ "name": name, "in": "query", "description": description, "schema": schema })
    });
    parameters.collect()
}
