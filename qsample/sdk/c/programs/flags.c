#include "flags.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char HELP[] =
    "Usage: qsample-run --model BUNDLE (--prompt TEXT | --input FILE) [OPTIONS]\n"
    "\n"
    "  Generate text. A sampling option left out takes the checkpoint's default, or else is neutral.\n"
    "\n"
    "Options:\n"
    "  --model BUNDLE           The folder that `qsample export` wrote.\n"
    "  --prompt TEXT            Text to continue. The output is streamed.\n"
    "  --input FILE             JSON Lines, each with \"prompt\" (text or ids) or \"messages\", and any\n"
    "                           sampling parameters; - is stdin.\n"
    "  --chat                   Send each text prompt as a user's message, through the chat template.\n"
    "  --json                   Print one JSON object a completion, in input order.\n"
    "  --slots N                Requests to run at once.  [default: 4]\n"
    "  --threads N              [default: the physical cores]\n"
    "  --max-context N          The most tokens of a prompt and its output.  [default: the bundle's]\n"
    "  --kv-cache TYPE          float32, float16 or int8.  [default: the bundle's]\n"
    "  --backend NAME           Any but native needs a build with ONNX Runtime.  [default: auto]\n"
    "  --provider-library FILE  The library of an ONNX Runtime provider that is a plugin.\n"
    "\n"
    "Sampling options are those of `qsample generate`, such as --temperature, --top-k, --top-p, --min-p,\n"
    "--repetition-penalty, --seed, --max-tokens, --stop, --logit-bias ID=BIAS, --logprobs and --ignore-eos.\n"
    "Grammars, beams, adapters, -n and --prompt-logprobs are only in Python.\n";

void stop(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fflush(stdout);
    fputs("Error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    fflush(stderr);
    _Exit(status);
}

void *needed(void *memory) {
    if (!memory) stop(1, "out of memory");
    return memory;
}

void add_setting(Settings *settings, const char *name, const char *value) {
    size_t count = settings->count++;
    if (!(count & (count + 1))) {
        settings->items = needed(realloc(settings->items, (2 * count + 2) * sizeof *settings->items));
    }
    settings->items[count] = (qsample_setting){needed(strdup(name)), needed(strdup(value))};
    settings->items[count + 1] = (qsample_setting){NULL, NULL};
}

void free_settings(Settings *settings) {
    for (size_t at = 0; at < settings->count; at++) {
        free((char *)settings->items[at].name);
        free((char *)settings->items[at].value);
    }
    free(settings->items);
}

static bool is_option(const char *name) {
    static const char *const NAMES[] = {"slots", "threads", "max_context", "kv_cache", "backend", "provider_library"};
    for (size_t at = 0; at < sizeof NAMES / sizeof *NAMES; at++) {
        if (!strcmp(name, NAMES[at])) return true;
    }
    return false;
}

/* False if the flag takes a value. */
static bool read_switch(Flags *flags, const char *flag) {
    if (!strcmp(flag, "--help") || !strcmp(flag, "-h")) exit(fputs(HELP, stdout) < 0);
    else if (!strcmp(flag, "--chat")) flags->is_chat = true;
    else if (!strcmp(flag, "--json")) flags->as_json = true;
    else if (!strcmp(flag, "--ignore-eos")) add_setting(&flags->parameters, "ignore_eos", "true");
    else if (!strcmp(flag, "--skip-special-tokens")) add_setting(&flags->parameters, "skip_special_tokens", "true");
    else if (!strcmp(flag, "--no-skip-special-tokens")) add_setting(&flags->parameters, "skip_special_tokens", "false");
    else return false;
    return true;
}

Flags read_flags(int count, char **arguments) {
    Flags flags = {0};
    for (int at = 1; at < count; at++) {
        const char *flag = arguments[at], *sign = strchr(flag, '=');
        if (read_switch(&flags, flag)) continue;
        if (*flag != '-') stop(2, "unexpected argument \"%s\". Try --help.", flag);
        if (!sign && ++at == count) stop(2, "%s is unknown, or needs a value. Try --help.", flag);
        if (!sign && !strncmp(arguments[at], "--", 2) && isalpha((unsigned char)arguments[at][2])) {
            stop(2, "%s is unknown, or needs a value. For one that begins with --, write %s=VALUE.", flag, flag);
        }
        const char *value = sign ? sign + 1 : arguments[at];
        char *name = needed(strdup(flag + strspn(flag, "-")));
        name[strcspn(name, "=")] = 0;
        for (char *dash = name; (dash = strchr(dash, '-'));) *dash = '_';

        if (!strcmp(name, "model") || !strcmp(name, "m")) flags.model = value;
        else if (!strcmp(name, "prompt")) flags.prompt = value;
        else if (!strcmp(name, "input")) flags.input = value;
        else add_setting(is_option(name) ? &flags.options : &flags.parameters, name, value);
        free(name);
    }
    if (!flags.model) stop(2, "give --model, the folder of a bundle. Try --help.");
    if (!flags.prompt == !flags.input) stop(2, "give exactly one of --prompt and --input");
    return flags;
}
