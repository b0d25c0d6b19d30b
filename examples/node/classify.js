// An application that calls the classifier of docs/guides/serve-a-model.md.
//
//   npm install
//   node classify.js ada/xor/classify 0,1 1,1
//
// It needs OUTBOARD_ADDRESS, OUTBOARD_TOKEN and, in OUTBOARD_TRUST, the server's certificate.

const fs = require("node:fs");
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const PROTO = path.join(__dirname, "../../protos/outboard/kserve/inference.proto");
const USAGE = `usage: node classify.js OWNER/WORKSPACE/MODEL X,Y [X,Y ...]
Set OUTBOARD_ADDRESS, OUTBOARD_TOKEN and OUTBOARD_TRUST, the path of the server's certificate.`;

function connect({ OUTBOARD_ADDRESS, OUTBOARD_TOKEN, OUTBOARD_TRUST }) {
  const definition = protoLoader.loadSync(PROTO, { keepCase: true, longs: Number });
  const { GRPCInferenceService } = grpc.loadPackageDefinition(definition).inference;
  const client = new GRPCInferenceService(
    OUTBOARD_ADDRESS,
    grpc.credentials.createSsl(fs.readFileSync(OUTBOARD_TRUST)),
    {
      // A certificate that the server has made for itself has this name, whatever its address.
      "grpc.ssl_target_name_override": "outboard.invalid",
      "grpc.max_receive_message_length": -1,
    },
  );
  const metadata = new grpc.Metadata();
  metadata.set("authorization", `Bearer ${OUTBOARD_TOKEN}`);
  const infer = promisify(client.ModelInfer.bind(client));
  return (request) => infer(request, metadata, { deadline: Date.now() + 30_000 });
}

async function main([model, ...points]) {
  const { OUTBOARD_ADDRESS, OUTBOARD_TOKEN, OUTBOARD_TRUST } = process.env;
  if (!(points.length && OUTBOARD_ADDRESS && OUTBOARD_TOKEN && OUTBOARD_TRUST)) {
    throw new Error(USAGE);
  }
  const infer = connect(process.env);
  const rows = points.map((point) => point.split(",").map(Number));
  const answer = await infer({
    model_name: model,
    inputs: [
      {
        name: "x",
        datatype: "FP32",
        shape: [rows.length, rows[0].length],
        contents: { fp32_contents: rows.flat() },
      },
    ],
    outputs: [{ name: "label" }],
  });
  // An output comes as little-endian bytes, and this one is INT64.
  const [labels] = answer.raw_output_contents;
  points.forEach((point, row) => console.log(`${point} is ${labels.readBigInt64LE(8 * row)}`));
  console.log(`answered by version ${answer.model_version}`);
}

main(process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
