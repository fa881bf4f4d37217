/* Written against the model.h of the release b6ebf1d, and never to be changed: it uses all that was there.
 *
 *     released WEIGHTS < inputs > outputs
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

/* The released declarations, which must still agree with the header's. */
const ModelTensor* model_input(size_t index);
const ModelTensor* model_output(size_t index);
int model_create(Model** model, int32_t device, const void* weights, size_t weight_bytes);
int model_run(Model* model, const void* const* inputs, void* const* outputs);
void model_destroy(Model* model);
const char* model_error(void);

static void* read_all(FILE* file, size_t bytes)
{
    void* data = malloc(bytes + 1);
    if (!file || fread(data, 1, bytes, file) != bytes) exit(3);
    return data;
}

int main(int argc, char** argv)
{
    void* weights = read_all(fopen(argv[argc - 1], "rb"), MODEL_WEIGHT_BYTES);
    const void* inputs[MODEL_INPUT_COUNT];
    void* outputs[MODEL_OUTPUT_COUNT];
    for (size_t i = 0; model_input(i); ++i) {
        const ModelTensor* input = model_input(i);
        fprintf(stderr, "%d %s %zu %d\n", input->name[0], input->dtype, input->rank, (int)input->shape[0]);
        inputs[i] = read_all(stdin, input->bytes);
    }
    for (size_t i = 0; model_output(i); ++i) outputs[i] = malloc(model_output(i)->bytes + 1);

    Model* model;
    if (model_create(&model, 0, weights, MODEL_WEIGHT_BYTES) || model_run(model, inputs, outputs)) {
        fprintf(stderr, "%s (workspace of %llu bytes)\n", model_error(), MODEL_WORKSPACE_BYTES);
        exit(2);
    }
    model_destroy(model);

    for (size_t i = 0; model_output(i); ++i) fwrite(outputs[i], 1, model_output(i)->bytes, stdout);
    for (size_t i = 0; model_output(i); ++i) free(outputs[i]);
    for (size_t i = 0; model_input(i); ++i) free((void*)inputs[i]);
    free(weights);
    return 0;
}
