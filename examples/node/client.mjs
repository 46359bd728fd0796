// A client made from protos/ alone. Usage: npm install && node client.mjs [ADDRESS]
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const protos = fileURLToPath(new URL("../../protos", import.meta.url));
const definition = loadSync("draftwire/v1/generation.proto", { includeDirs: [protos], defaults: true });
const { Generation } = grpc.loadPackageDefinition(definition).draftwire.v1;

const client = new Generation(process.argv[2] ?? "127.0.0.1:50050", grpc.credentials.createInsecure());
const request = {
  chat: { messages: [{ role: "user", content: "Name a colour." }] },
  sampling: { seed: 1 },
  maxTokens: 24,
};
for await (const response of client.generate(request)) process.stdout.write(response.text);
console.log();
client.close();
