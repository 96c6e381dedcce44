// The members of the API's replies that the page reads. /v1/openapi.json describes them.

interface Status {
  version: string;
  policy_revision: string;
  reload_failed: boolean;
  store_trouble: string | null;
  store_warning: string | null;
  draining: boolean;
  read_only: boolean;
  providers: ProviderLoad[];
  hosts_down: number;
  outages: Outage[];
  usage_names: string[];
}

interface ProviderLoad {
  name: string;
  calls_per_second: number;
  in_flight: number;
  waiting: number;
  oldest_seconds: number;
  deferred_waiting: number | null;
  watched: Watched | null;
  accounts_keep_changing: boolean;
}

interface Outage {
  provider: string;
  host: string;
  last_failure: string;
  seconds: number;
  next_probe_seconds: number;
}

interface Watched {
  calls: number;
  would_have_waited: Record<string, number>;
  would_have_refused: Record<string, number>;
}

interface CallerSpend {
  caller: string;
  spent: number;
  pace_per_second: number;
}

interface Recent {
  step_seconds: number;
  steps: number[];
  callers: CallerSpend[];
}

interface Budget {
  provider: string;
  limit: string;
  scope: string;
  kind: "rate" | "bucket" | "quota" | "concurrency";
  unit: string;
  capacity: number;
  origin: "typed" | "assumed" | "stated" | "inferred" | "open";
  window_seconds: number | null;
  own_budget: boolean;
  enforce: boolean;
  used: number;
  remaining: number;
  observed_remaining: number | null;
  reset_seconds: number;
  pace_per_second: number;
  runs_out_seconds: number | null;
  state: "ok" | "at_limit" | "running_out" | "spent";
  paused: boolean;
  too_early: boolean;
  held_cost: number | null;
  recent: Recent | null;
}

interface Spender extends CallerSpend {
  provider: string;
  limit: string;
  scope: string;
  unit: string;
  share: number;
}

interface Queue {
  provider: string;
  account: string;
  caller: string;
  size: number;
  oldest_seconds: number;
  limits: string[];
  paused: boolean;
}

interface Pause {
  provider: string;
  scope: string;
  cause: "operator" | "held" | "exhausted" | "throttled" | "recovering";
  reason: string | null;
  since: string | null;
  remaining_seconds: number | null;
  watched: boolean;
}

interface Incident {
  id: string;
  received_at: string;
  provider: string;
  account: string;
  caller: string;
  method: string;
  route: string | null;
  observed: { status: number; retry_after: string[]; read_as: string };
  decided: { scope: string; decision: string; review: boolean; resume_at: string | null };
}

interface Backlog {
  provider: string;
  waiting: number;
  running: number;
  done: number;
  expired: number;
  review: number;
  oldest_seconds: number;
  drain_seconds: number | null;
}

interface DeferredCall {
  reference: string;
  provider: string;
  account: string;
  caller: string;
  method: string;
  route: string | null;
  state: string;
  detail: string;
  attempts: number;
  status: number | null;
  submitted_at: string;
  deadline: string;
  ended_at: string | null;
}

interface FoundAccounts {
  accounts: { provider: string; account: string; in_use: boolean }[];
  is_name: boolean;
}

interface Figures {
  calls: number;
  units: Record<string, number>;
  wait_seconds: number;
  estimated_calls: number;
  unpriced_calls: number;
}

/** It also has a member for each name in `by`. */
type UsageRow = Figures & Record<string, unknown>;

interface Usage {
  since: string;
  until: string;
  by: string[];
  usage: UsageRow[];
  total: Figures;
}
