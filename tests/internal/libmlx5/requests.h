#include <infiniband/verbs.h>

enum { MAX_BATCH = 256, MAX_SGES = 33, MAX_INLINE = 512 };

// A request with no union and no pointer into Go's memory, for cgo to fill.
struct request {
	uint64_t id, remote_addr, operand, compare;
	uint32_t opcode, flags, imm, rkey;
	uint32_t new_key, access; // of a bind, whose range is sges[0]
	uint32_t qp_num, qkey;
	struct ibv_ah *ah;
	int num_sge, inline_length;
	struct ibv_sge sges[MAX_SGES];
	char inline_data[MAX_INLINE];
};

// The list holds until the next call, or the next post_sends.
struct ibv_send_wr *link_sends(struct request *requests, int count);

// These return how many were posted, and set errno if that is not all.
int post_sends(struct ibv_qp *qp, struct request *requests, int count);
int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, struct request *requests, int count);

// A queue with timestamps has its own calls. poll_timed is ibv_poll_cq, and also gives times.
struct ibv_cq *create_timed_cq(struct ibv_context *context, int depth, struct ibv_comp_channel *channel);
int poll_timed(struct ibv_cq *cq, int count, struct ibv_wc *into, uint64_t *nanoseconds);

// These reach what libibverbs has as macros and unions.
struct ibv_mr *register_memory(struct ibv_pd *pd, uintptr_t start, size_t length, unsigned access);
int moderate(struct ibv_cq *cq, uint16_t count, uint16_t period);
uint32_t immediate_of(struct ibv_wc *wc);
int take_event(struct ibv_comp_channel *channel);
