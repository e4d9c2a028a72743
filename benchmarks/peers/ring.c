/* A ring all-reduce of 1 MiB of floats on each rank, with every element checked. For SimGrid's SMPI. */
#include <mpi.h>
#include <stdlib.h>

enum { COUNT = 1 << 18 };

int main(int argc, char **argv) {
    int rank, ranks, wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int piece = COUNT / ranks, next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    float *data = malloc(COUNT * sizeof(float)), *arrived = malloc(piece * sizeof(float));
    for (int i = 0; i < COUNT; i++) data[i] = rank + i % 7;
    for (int step = 0; step < 2 * (ranks - 1); step++) {
        float *sent = data + (rank + 2 * ranks - step) % ranks * piece;
        float *kept = data + (rank + 2 * ranks - step - 1) % ranks * piece;
        int reducing = step < ranks - 1;
        MPI_Sendrecv(sent, piece, MPI_FLOAT, next, 0, reducing ? arrived : kept, piece, MPI_FLOAT, previous, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; reducing && i < piece; i++) kept[i] += arrived[i];
    }
    for (int i = 0; i < COUNT; i++) wrong |= data[i] != ranks * (ranks - 1) / 2 + ranks * (i % 7);
    MPI_Finalize();
    return wrong;
}
