use super::Failure;
use super::downstream::Downstream;
use super::exchange::Exchange;

/// Answers a planned call.
pub async fn serve(exchange: &mut Exchange, downstream: &mut Downstream) -> Result<(), Failure> {
    let answer = exchange.fetch(downstream).await?;
    answer.relay(exchange, downstream, &mut ()).await
}
