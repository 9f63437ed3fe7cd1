/* Runs an exported model: reads its arguments from standard input, and writes its results to standard output. */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
    const void *arguments[MODEL_ARGUMENT_COUNT];
    void *results[MODEL_RESULT_COUNT];

    for (int i = 0; i < MODEL_ARGUMENT_COUNT; i++) {
        size_t size = model_argument_bytes[i];
        void *array = malloc(size);
        if (!array || fread(array, 1, size, stdin) != size) {
            fprintf(stderr, "cannot read argument %d\n", i);
            return 1;
        }
        arguments[i] = array;
    }
    for (int i = 0; i < MODEL_RESULT_COUNT; i++) {
        if (!(results[i] = malloc(model_result_bytes[i]))) return 1;
    }

    int status = model_run(arguments, results);
    if (status != MODEL_OK) {
        fputs(status == MODEL_UNSUPPORTED_CPU ? "this CPU cannot run the model\n" : "out of memory\n", stderr);
        return 1;
    }

    for (int i = 0; i < MODEL_RESULT_COUNT; i++) fwrite(results[i], 1, model_result_bytes[i], stdout);
    return 0;
}
