/* On Windows a program starts here, so that its arguments, its files' names and its console are UTF-8, as they are
 * elsewhere. The build renames the program's own `main`. */
#include <fcntl.h>
#include <io.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

int main_in_utf8(int count, char **arguments);

static UINT input_page, output_page;

/* The console outlives the program. */
static void restore_console(void) {
    fflush(NULL);
    SetConsoleCP(input_page);
    SetConsoleOutputCP(output_page);
}

static char *narrowed(const wchar_t *wide) {
    int size = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
    char *text = malloc((size_t)size);
    if (text) WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, size, NULL, NULL);
    return text;
}

int wmain(int count, wchar_t **wide) {
    char **arguments = calloc((size_t)count + 1, sizeof *arguments);
    for (int index = 0; index < count; index++) {
        if (arguments && (arguments[index] = narrowed(wide[index]))) continue;
        fputs("out of memory\n", stderr);
        return EXIT_FAILURE;
    }
    setlocale(LC_CTYPE, ".UTF8"); /* for fopen */
    _setmode(_fileno(stdout), _O_BINARY);
    input_page = GetConsoleCP();
    output_page = GetConsoleOutputCP();
    atexit(restore_console);
    SetConsoleCP(CP_UTF8);
    SetConsoleOutputCP(CP_UTF8);
    return main_in_utf8(count, arguments);
}
