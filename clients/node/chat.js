// Streams a chat reply from a Lorakeet server.
//
//   npm install
//   node chat.js --adapter pirate "Why is the sky blue?"
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { server: { type: "string", default: "127.0.0.1:50051" }, adapter: { type: "string", default: "" } },
});
const proto = fileURLToPath(new URL("../../protos/inference.proto", import.meta.url));
const { InferenceService } = grpc.loadPackageDefinition(protoLoader.loadSync(proto)).lorakeet.v1;
const client = new InferenceService(values.server, grpc.credentials.createInsecure());

const stream = client.generate({
  prompt: { chat: { messages: [{ role: "user", parts: [{ text: positionals[0] }] }] } },
  adapter: values.adapter,
  sampling: { temperature: 0 },
  stopping: { maxTokens: 100 },
});
for await (const response of stream) process.stdout.write(response.text ?? "");
console.log();
client.close();
