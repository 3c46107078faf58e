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
