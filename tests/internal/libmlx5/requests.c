#include <endian.h>
#include <errno.h>

#include "requests.h"

struct send {
	struct ibv_send_wr wr;
	struct ibv_mw window;
	struct ibv_mr region;
};

static void convert(struct send *send, struct request *r)
{
	struct ibv_send_wr *wr = &send->wr;
	*wr = (struct ibv_send_wr){.wr_id = r->id, .opcode = r->opcode, .send_flags = r->flags, .sg_list = r->sges, .num_sge = r->num_sge};
	if (r->inline_length) {
		r->sges[0] = (struct ibv_sge){(uintptr_t)r->inline_data, r->inline_length};
		wr->num_sge = 1;
		wr->send_flags |= IBV_SEND_INLINE;
	}
	wr->imm_data = htobe32(r->imm);
	switch (r->opcode) {
	case IBV_WR_SEND_WITH_INV:
	case IBV_WR_LOCAL_INV:
		wr->invalidate_rkey = r->rkey;
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr->wr.atomic.remote_addr = r->remote_addr;
		wr->wr.atomic.rkey = r->rkey;
		wr->wr.atomic.compare_add = r->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? r->compare : r->operand;
		wr->wr.atomic.swap = r->operand;
		break;
	case IBV_WR_BIND_MW:
		// libmlx5 reads only the keys and the type of these two.
		send->window = (struct ibv_mw){.rkey = r->rkey, .type = IBV_MW_TYPE_2};
		send->region = (struct ibv_mr){.lkey = r->sges[0].lkey};
		wr->bind_mw.mw = &send->window;
		wr->bind_mw.rkey = r->new_key;
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){&send->region, r->sges[0].addr, r->sges[0].length, r->access};
		break;
	default:
		wr->wr.rdma.remote_addr = r->remote_addr;
		wr->wr.rdma.rkey = r->rkey;
	}
	if (r->ah) {
		wr->wr.ud.ah = r->ah;
		wr->wr.ud.remote_qpn = r->qp_num;
		wr->wr.ud.remote_qkey = r->qkey;
	}
}

static struct send sends[MAX_BATCH];

struct ibv_send_wr *link_sends(struct request *requests, int count)
{
	struct ibv_send_wr *first = NULL;
	for (int i = count; i-- > 0; first = &sends[i].wr) {
		convert(&sends[i], &requests[i]);
		sends[i].wr.next = first;
	}
	return first;
}

int post_sends(struct ibv_qp *qp, struct request *requests, int count)
{
	struct ibv_send_wr *refused;
	errno = ibv_post_send(qp, link_sends(requests, count), &refused);
	return errno ? (struct send *)refused - sends : count;
}

int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, struct request *requests, int count)
{
	static struct ibv_recv_wr list[MAX_BATCH];
	struct ibv_recv_wr *first = NULL, *refused;
	for (int i = count; i-- > 0; first = &list[i])
		list[i] = (struct ibv_recv_wr){requests[i].id, first, requests[i].sges, requests[i].num_sge};
	errno = qp ? ibv_post_recv(qp, first, &refused) : ibv_post_srq_recv(srq, first, &refused);
	return errno ? refused - list : count;
}

struct ibv_mr *register_memory(struct ibv_pd *pd, uintptr_t start, size_t length, unsigned access)
{
	return ibv_reg_mr(pd, (void *)start, length, access);
}

int moderate(struct ibv_cq *cq, uint16_t count, uint16_t period)
{
	return ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, period}});
}

struct ibv_cq *create_timed_cq(struct ibv_context *context, int depth, struct ibv_comp_channel *channel)
{
	uint64_t fields = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
	return ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = depth, .channel = channel, .wc_flags = fields}));
}

int poll_timed(struct ibv_cq *plain, int count, struct ibv_wc *into, uint64_t *nanoseconds)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain;
	if (!count || ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}))
		return 0;
	int n = 0;
	do {
		struct ibv_wc *wc = &into[n];
		*wc = (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status, .qp_num = ibv_wc_read_qp_num(cq)};
		if (wc->status) {
			wc->vendor_err = ibv_wc_read_vendor_err(cq);
			continue;
		}
		nanoseconds[n] = ibv_wc_read_completion_wallclock_ns(cq);
		wc->opcode = ibv_wc_read_opcode(cq);
		// Where ibv_poll_cq leaves the length out or makes it up, this call gives the entry's.
		if (wc->opcode == IBV_WC_COMP_SWAP || wc->opcode == IBV_WC_FETCH_ADD)
			wc->byte_len = 8;
		else if (wc->opcode == IBV_WC_RDMA_READ || wc->opcode & IBV_WC_RECV)
			wc->byte_len = ibv_wc_read_byte_len(cq);
		wc->wc_flags = ibv_wc_read_wc_flags(cq);
		wc->imm_data = ibv_wc_read_imm_data(cq);
		wc->src_qp = ibv_wc_read_src_qp(cq);
		wc->slid = ibv_wc_read_slid(cq);
		wc->sl = ibv_wc_read_sl(cq);
		wc->dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
	} while (++n < count && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	return n;
}

uint32_t immediate_of(struct ibv_wc *wc)
{
	if (wc->wc_flags & IBV_WC_WITH_IMM)
		return be32toh(wc->imm_data);
	return wc->wc_flags & IBV_WC_WITH_INV ? wc->invalidated_rkey : 0;
}

int take_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;
	if (ibv_get_cq_event(channel, &cq, &context))
		return errno;
	ibv_ack_cq_events(cq, 1);
	return 0;
}
