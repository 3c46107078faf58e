// Connects to itself at an IPv4 address with libmlx5 and librdmacm, on queues with
// timestamps and moderation, and writes from a region with relaxed ordering into the dma-buf
// that is descriptor 3. It then prints both keys, and waits for the end of its input.
// tests/interop does the same with Verbena, and compares what the firmware saw.
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

enum { SIZE = 8192, OFFSET = 4096, ADDR = 0x70000000, DEPTH = 16 };

#define MUST(ok) ((ok) ? (void)0 : err(1, "%s", #ok))

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(channel, &event) && event->event == type);
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static struct ibv_cq *add_queues(struct rdma_cm_id *id, struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(id->verbs, &(struct ibv_cq_init_attr_ex){.cqe = 2 * DEPTH, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP}));
	MUST(cq && !ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {8, 100}}));
	MUST(!rdma_create_qp(id, pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 1, 1}}));
	return cq;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	MUST(argc == 2 && inet_pton(AF_INET, argv[1], &address.sin_addr));
	struct rdma_event_channel *near = rdma_create_event_channel(), *far = rdma_create_event_channel();
	struct rdma_cm_id *listener, *client;
	MUST(near && far && !rdma_create_id(far, &listener, NULL, RDMA_PS_TCP) && !rdma_create_id(near, &client, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
	address.sin_port = rdma_get_src_port(listener);
	MUST(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&address, 5000));
	MUST(!rdma_resolve_route(expect(near, RDMA_CM_EVENT_ADDR_RESOLVED), 5000));
	expect(near, RDMA_CM_EVENT_ROUTE_RESOLVED);

	static char text[SIZE];
	memset(text, 'C', SIZE);
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
	struct ibv_pd *pd = ibv_alloc_pd(client->verbs);
	MUST(pd);
	struct ibv_mr *source = ibv_reg_mr(pd, text, SIZE, access), *target = ibv_reg_dmabuf_mr(pd, OFFSET, SIZE, ADDR, 3, access);
	MUST(source && target);

	struct rdma_conn_param param = {.responder_resources = 16, .initiator_depth = 16, .retry_count = 6, .rnr_retry_count = 6};
	struct ibv_cq *cq = add_queues(client, pd);
	MUST(!rdma_connect(client, &param));
	struct rdma_cm_id *server = expect(far, RDMA_CM_EVENT_CONNECT_REQUEST);
	add_queues(server, pd);
	MUST(!rdma_accept(server, &param));
	expect(near, RDMA_CM_EVENT_ESTABLISHED);
	expect(far, RDMA_CM_EVENT_ESTABLISHED);

	struct ibv_sge sge = {(uintptr_t)text, SIZE, source->lkey};
	struct ibv_send_wr *refused, write = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {ADDR, target->rkey}};
	MUST(!ibv_post_send(client->qp, &write, &refused));
	struct ibv_wc done;
	while (!ibv_poll_cq(cq, 1, &done))
		;
	MUST(done.status == IBV_WC_SUCCESS);
	printf("%u %u\n", source->rkey, target->rkey);
	fflush(stdout);
	getchar();
}
