// Runs the official SDK's worker, with the flags and variables that it shares with sandbox-runner.

import { parseArgs } from "node:util";

import Anthropic from "@anthropic-ai/sdk";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { workdir: { type: "string" }, "memory-sync-interval": { type: "string", default: "15s" } },
});

const worker = new Anthropic({ baseURL: process.env.ANTHROPIC_BASE_URL }).beta.environments.work.worker({
  environmentId: process.env.ANTHROPIC_ENVIRONMENT_ID,
  environmentKey: process.env.ANTHROPIC_ENVIRONMENT_KEY,
  workdir: values.workdir,
  memorySyncIntervalMs: parseFloat(values["memory-sync-interval"]) * 1000,
});

const abortController = new AbortController();
process.on("SIGTERM", () => abortController.abort());
await (positionals[0] === "poll" ? worker.run(abortController.signal) : worker.handleItem({ signal: abortController.signal }));
