import type { SamplingParams } from "./parameters.js";

export type { SamplingParams };

/**
 * Open a bundle: a folder in Node, or the address of one in a browser. This verifies the files that it reads, takes
 * the fastest graph that the runtime can load, and runs the bundle's self-test.
 */
export function load(bundle: string | URL, options?: LoadOptions): Promise<Model>;

export type Device = "cpu" | "wasm" | "webgpu";

export interface LoadOptions {
  /** Node has "cpu". In a browser, "auto" takes "webgpu" if it can, and else "wasm". */
  device?: "auto" | Device;
  /** Threads on the CPU. A page has only one unless it is cross-origin isolated. */
  threads?: number;
  /** Is told what fraction of the graph and its weights has been read. */
  onProgress?: (fraction: number) => void;
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | (string & {});
  content: string;
  /** An earlier reply's `reasoning`, for a template that shows it. */
  reasoning_content?: string;
}

export interface GenerateOptions extends SamplingParams {
  /** Ends the reply, with the finish reason "cancelled". */
  signal?: AbortSignal;
}

export interface TemplateOptions {
  /** More variables for the chat template, such as `enable_thinking`. */
  chat_template_kwargs?: Readonly<Record<string, unknown>>;
}

/** A model runs one request at a time. The others wait, in the order in which they were made. */
export interface Model {
  /** The checkpoint's name. */
  readonly name: string;
  readonly device: Device;
  /** The target whose graph runs, such as "onnxruntime". */
  readonly target: string;
  /** Why a browser that was left to choose runs the model on its CPU. */
  readonly why_not_webgpu?: string;
  /** The most tokens of a prompt and its output together. */
  readonly max_context: number;
  /** The checkpoint's own settings. */
  readonly defaults: Readonly<SamplingParams>;
  readonly has_template: boolean;

  /** Continue a text or token ids. A special token that the text spells is recognised. */
  generate(prompt: string | readonly number[] | Int32Array | Uint32Array, options?: GenerateOptions): Reply;
  /** Answer a conversation, through the chat template. A special token that a message spells stays text. */
  chat(messages: readonly Message[], options?: GenerateOptions & TemplateOptions): Reply;
  /** The ids that `generate` makes of a text. */
  encode(text: string): number[];
  /** The ids that `chat` makes of a conversation. */
  chat_prompt(messages: readonly Message[], options?: TemplateOptions): number[];
  /** Cancel every reply that has not finished, and free the model. */
  close(): Promise<void>;
}

/** A reply begins at once. Iterate over it for its text, piece by piece. Leaving the loop early cancels it. */
export interface Reply extends AsyncIterable<string> {
  /** The text so far. */
  readonly text: string;
  /** What a model has thought before its answer in a chat. None of this is in `text`. */
  readonly reasoning: string;
  /** The generated tokens so far. The one that stopped the reply is among them. */
  readonly token_ids: readonly number[];
  /** Null until the reply has ended. */
  readonly finish_reason: "stop" | "length" | "cancelled" | "error" | null;
  /** The seed that was given, or else the one that was chosen. */
  readonly seed: number | bigint;
  readonly prompt_tokens: number;
  /** How many of the prompt's tokens were in the cache already, once the reply has had its turn. */
  readonly cached_tokens: number;
  /** How many tokens the dense graph has drawn. */
  readonly dense_steps: number;
  /** Each token's log-probability, with the parameter `logprobs`. */
  readonly logprobs?: readonly number[];
  /** For each token, the likeliest ids and their log-probabilities, best first, if `logprobs` is above 0. */
  readonly top_logprobs?: readonly ReadonlyMap<number, number>[];
  /** Gives the reply once it has ended, or rejects if a step failed. */
  readonly finished: Promise<Reply>;

  /** Iterate over what each token adds, reasoning included. */
  parts(): AsyncIterableIterator<Part>;
  cancel(): void;
}

export interface Part {
  /** This and `reasoning` are whole characters, perhaps none. */
  readonly text: string;
  readonly reasoning: string;
  /** Absent in the last part of a cancelled reply. */
  readonly token_id?: number;
}

export class QsampleError extends Error {
  readonly code: "bad_argument" | "too_long" | "bad_bundle" | "unsupported" | "self_test_failed" | "run_failed";
  /** The parameter, the option or the file at fault. */
  readonly field?: string;
}
