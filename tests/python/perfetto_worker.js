// Runs the trace processor of Perfetto's UI, which is WebAssembly for a web worker, in Node.js.
// Its folder is the argument. Requests come from stdin, and their replies go to stdout.
const fs = require("node:fs");
const vm = require("node:vm");

process.chdir(process.argv[2]);

class XMLHttpRequest {
  open(_method, file) {
    this.response = fs.readFileSync(file);
  }
  send() {}
}

const worker = vm.createContext({
  console: new console.Console(process.stderr),
  WorkerGlobalScope: Object,
  location: { href: "" },
  XMLHttpRequest, URL, TextDecoder, Uint8Array, crypto, performance, setTimeout,
});
vm.runInContext(`self = globalThis; ${fs.readFileSync("engine_bundle.js", "utf8")}`, worker);

// The worker is ready once its promises have run.
setImmediate(() => {
  const port = { postMessage: (reply) => process.stdout.write(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
