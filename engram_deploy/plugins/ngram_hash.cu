// Table rows for every token and head: offset + (XOR of id * multiplier) mod prime.
//
// The order of the arguments is TensorRT's: input tensors, then scalars, then outputs.
extern "C" __global__ void ngram_hash(
    const long long* ids,          // [batch, span - 1 + length], oldest first
    const long long* multipliers,  // [span, heads]
    const long long* primes,       // [heads]
    const long long* offsets,      // [heads]
    int batch, int length, int span, int heads,
    long long* rows)               // [batch, length, heads]
{
    const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= (long long)batch * length * heads) return;
    const int head = (int)(index % heads);
    const long long token = index / heads;
    const long long* window = ids + token + token / length * (span - 1);

    // Unsigned, since the products must wrap around and signed overflow is undefined.
    unsigned long long mix = 0;
    for (int i = 0; i < span; ++i) {
        mix ^= (unsigned long long)window[i] * (unsigned long long)multipliers[i * heads + head];
    }
    // C's remainder takes the sign of the mix; the model's is never negative.
    const long long remainder = (long long)mix % primes[head];
    rows[index] = offsets[head] + (remainder < 0 ? remainder + primes[head] : remainder);
}
