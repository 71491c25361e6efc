export class QsampleError extends Error {
  name = "QsampleError";

  // index.d.ts lists the codes. `field` is the parameter, the option or the file at fault.
  constructor(code, message, field) {
    super(message);
    this.code = code;
    this.field = field;
  }
}

export const badArgument = (field, message) => new QsampleError("bad_argument", message, field);
export const badFile = (file, message) => new QsampleError("bad_bundle", message, file);
export const unsupported = (field, message) => new QsampleError("unsupported", message, field);

// WebAssembly can throw a bare number.
export const reasonOf = (error) => String(error?.message ?? error);
