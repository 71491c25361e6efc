export default {
  base: "./", // so that the built page works from any folder of a site
  // These headers isolate the page, which lets WebAssembly use several threads.
  server: { headers: { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" } },
  worker: { format: "es" }, // ONNX Runtime's script has an await at its top level
};
