// A whole settleq producer that is its own owner, for Node.js 26, with no dependencies.
//
//   SETTLEQ_REDIS_URL=redis://:PASSWORD@localhost:6379 SETTLEQ_OWNER_KEYS=OWNER:SECRET \
//     node owner.mjs [WORKSPACE [OPERATION]]
//
// It prints the settled operation. Every command is a function of those two names, so a second
// run, or a run after a crash, adopts what the first recorded and changes nothing.
import { createHmac, hash, randomUUID } from "node:crypto";
import { connect } from "node:net";
import { setTimeout } from "node:timers/promises";

const QUEUE = "rq:queue:settleq";
const [workspace = "node", operation = "op-1"] = process.argv.slice(2);
const getSetting = (name) => process.env[name] || exitWithError(`Set ${name}.`);
const url = new URL(getSetting("SETTLEQ_REDIS_URL"));
const [, owner, secret] =
  getSetting("SETTLEQ_OWNER_KEYS").match(/([^\s:,]+):([^\s,]+)/) ??
  exitWithError("A key is OWNER:SECRET.");

function exitWithError(message) {
  console.error(message);
  process.exit(1);
}

// Redis: just enough of its wire format, one request at a time.

if (!["redis:", "unix:"].includes(url.protocol)) exitWithError("Use a redis:// or unix:// URL.");
const isUnixSocket = url.protocol === "unix:";
const socket = isUnixSocket
  ? connect(decodeURIComponent(url.pathname))
  : connect(url.port || 6379, url.hostname.replace(/^\[|\]$/g, ""));
socket.on("error", (error) =>
  exitWithError(`Redis: ${error.message}. It is safe to run this again.`),
);
const chunks = socket[Symbol.asyncIterator]();
let buffer = Buffer.alloc(0);

async function receiveChunk() {
  const { value, done } = await chunks.next();
  if (done) exitWithError("Redis closed the connection. It is safe to run this again.");
  buffer = Buffer.concat([buffer, value]);
}

async function readBytes(length) {
  while (buffer.length < length + 2) await receiveChunk();
  const text = buffer.toString("utf8", 0, length);
  buffer = buffer.subarray(length + 2);
  return text;
}

async function readResponse() {
  while (!buffer.includes("\r\n")) await receiveChunk();
  const line = await readBytes(buffer.indexOf("\r\n"));
  const [type, rest] = [line[0], line.slice(1)];
  if (type === "-") exitWithError(`Redis: ${rest}`);
  if (type === "+" || type === ":") return rest;
  if (rest === "-1") return null;
  if (type === "$") return readBytes(Number(rest));
  const items = [];
  while (items.length < Number(rest)) items.push(await readResponse());
  return items;
}

function callRedis(...args) {
  const parts = args.map((arg) => `$${Buffer.byteLength(`${arg}`)}\r\n${arg}\r\n`);
  socket.write(`*${args.length}\r\n${parts.join("")}`);
  return readResponse();
}

// Delivery: the same command, under fresh job ids, until one of them gets a reply.

async function sendCommand(fields) {
  const command = JSON.stringify({ v: 1, workspace, ...fields });
  const data = JSON.stringify(["settleq.apply", null, [command], {}]);
  for (let timeout = 1000; ; timeout = Math.min(2 * timeout, 30000)) {
    const id = randomUUID();
    // In one transaction, so that neither a crash nor a flush can separate the job from its id.
    await callRedis("MULTI");
    await callRedis("HSET", `rq:job:${id}`, "data", data, "origin", "settleq");
    await callRedis("RPUSH", QUEUE, id);
    await callRedis("EXEC");
    let streams, isQueued;
    do {
      // Check the queue first, so that a job that was just claimed still gets a whole timeout.
      isQueued = (await callRedis("LPOS", QUEUE, id)) !== null;
      streams = await callRedis("XREAD", "BLOCK", timeout, "STREAMS", `rq:results:${id}`, 0);
    } while (!streams && isQueued);
    if (!streams) {
      console.error(`No reply to ${fields.type}; sending it again.`);
      continue;
    }
    const [[, [[, entry]]]] = streams;
    const reply = JSON.parse(Buffer.from(entry[entry.indexOf("return_value") + 1], "base64"));
    if (reply.code) {
      exitWithError(`${fields.type} was ${reply.status} (${reply.code}): ${reply.message}`);
    }
    return reply;
  }
}

const computeProof = (...lines) =>
  createHmac("sha256", secret).update(["settleq.v1", ...lines].join("\n")).digest("hex");

// This stands for your own storage. A retry must name the same commit, or it is a conflict.
const makeObjectId = (...parts) => hash("sha1", parts.join("\n"));

async function openWorkspace(repository) {
  const [commit, tree] = [makeObjectId("commit", workspace), makeObjectId("tree", workspace)];
  const proof = computeProof("open", workspace, owner, repository, commit, tree);
  await sendCommand({ type: "open", owner, repository, commit, tree, proof });
}

async function admitOperation(tool, args) {
  let reply = await sendCommand({ type: "admit", operation, tool, args });
  if (reply.status === "waiting") console.error("Waiting for the reservation.");
  while (reply.status === "waiting") {
    // Subscribing to wake-ups would be faster, but they can be lost, so polling is needed anyway.
    await setTimeout(500);
    reply = await sendCommand({ type: "get", operation });
  }
  return reply;
}

function settleOperation({ dispatch, base, paths, profile, cancel_requested }, result) {
  const command = { type: "settle", operation, dispatch };
  if (cancel_requested) {
    const kind = "operation_failed_no_effect";
    const proof = computeProof(kind, workspace, operation, dispatch);
    return sendCommand({ ...command, outcome: { kind }, result: { code: "cancelled" }, proof });
  }
  const [kind, parent] = ["successor", base.commit];
  const [commit, tree] = [makeObjectId("commit", dispatch), makeObjectId("tree", dispatch)];
  const outcome = { kind, parent, commit, tree, paths, profile };
  const signed = [workspace, operation, dispatch, parent, commit, tree, profile, ...paths];
  return sendCommand({ ...command, outcome, result, proof: computeProof(kind, ...signed) });
}

if (url.password) {
  await callRedis("AUTH", ...[url.username, url.password].filter(Boolean).map(decodeURIComponent));
}
const database = url.searchParams.get("db") ?? (isUnixSocket ? "" : url.pathname.slice(1));
if (database) await callRedis("SELECT", database);

const content = "Hello from Node\n";
await openWorkspace("notes");
let reply = await admitOperation("Write", { path: "hello.txt", content });
if (reply.status === "admitted") {
  reply = await settleOperation(reply, { bytes: Buffer.byteLength(content) });
}
console.log(JSON.stringify(reply));
socket.destroy();
